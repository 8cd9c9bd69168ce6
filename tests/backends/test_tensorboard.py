"""TensorBoard itself, with each of its two loaders, shows what the journal holds."""

import html
import json
import re
import urllib.error
import urllib.request
from urllib.parse import urlencode

import pytest

from d2_tracking.delivery.delivery import Delivery
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from tests.support.trackers.tensorboard import TensorBoardUnderTest
from tests.support.waiting import wait_for

ODD = ["<b>a|b</b>", "[red](x)", "=1+1", "_target_", "*a* `b`"]


def deliver(folder, start, *records):
    appender = Appender(folder, start)
    appender.append(*records)
    appender.close(r.End(status="completed"))
    delivery = Delivery(folder, "tensorboard")
    while delivery.step_points() or any(map(delivery.step_files, delivery.files)):
        pass


def scalars(name, *points):
    return [r.Scalars(iteration=at, values={name: value}) for at, value in points]


@pytest.mark.parametrize("rust_loader", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_a_running_tensorboard_follows_a_resume_and_a_late_evaluation(start, tmp_path, rust_loader):
    folder = RunFolder.new(tmp_path)
    curve = {"label": "cat", "positives": 4, "thresholds": [0.1, 0.5], "tp": [3, 2], "fp": [4, 0]}
    undetected = curve | {"label": "dog", "tp": [0, 0], "fp": [0, 0]}
    deliver(
        folder,
        r.Start(),
        *scalars("loss", (19, 3), (39, 2), (55, 9)),
        *scalars("bbox/AP", (19, 10), (39, 20)),
        r.Table(iteration=19, name="classes", columns=["class"], rows=[[name] for name in ODD]),
        r.PrecisionRecall(iteration=19, name="pr", curves=[curve, undetected]),
        r.Log(iteration=19, text="first ``` <b>line</b>"),
        r.Log(iteration=19, text="second line"),
    )
    flags = ["--logdir", folder.path, "--host", "127.0.0.1", "--port", "0", "--reload_interval", "1"]
    server = start.script("-m", "tensorboard.main", *flags, "--load_fast", rust_loader)
    server.wait_for_output("CTRL+C")
    url = re.search(r"http://127.0.0.1:\d+", server.output)[0]

    def get(route, tag):
        try:
            with urllib.request.urlopen(
                f"{url}/data/plugin/{route}?{urlencode({'run': 'tensorboard', 'tag': tag})}"
            ) as reply:
                return json.load(reply)
        except urllib.error.HTTPError:
            return []

    def shows(tag, *points):
        wait_for(
            lambda: [tuple(row[1:]) for row in get("scalars/scalars", tag)] == list(points), f"{tag} {points}"
        )

    shows("loss", (19, 3), (39, 2), (55, 9))
    cells = re.findall("<td>(.*)</td>", wait_for(lambda: get("text/text", "classes"))[0]["text"])
    assert [html.unescape(cell) for cell in cells] == ODD and "<" not in "".join(cells)
    assert "first ``` &lt;b&gt;line&lt;/b&gt;\nsecond line" in get("text/text", "run/log 1")[-1]["text"]
    (shown,) = get("pr_curves/pr_curves", "pr/cat")["tensorboard"]
    assert (shown["recall"][0], shown["recall"][50], shown["precision"][50]) == (0.75, 0.5, 1)
    assert shown["precision"][-1] == 1
    (shown,) = get("pr_curves/pr_curves", "pr/dog")["tensorboard"]
    assert (shown["recall"], shown["precision"]) == ([0], ["NaN"])

    deliver(
        folder, r.Start(iteration=40, rewind=40), *scalars("loss", (59, 1)), *scalars("bbox/AP", (60, 30))
    )
    shows("loss", (19, 3), (39, 2), (59, 1))
    deliver(folder, r.Start(role="evaluation"), *scalars("bbox/AP", (19, 35)))
    shows("bbox/AP", (19, 35), (39, 20), (60, 30))
    wait_for(lambda: get("scalars/scalars", "summary/bbox/AP_best_iteration")[-1][2] == 19)
    assert [get("scalars/scalars", f"summary/bbox/AP_{which}")[-1][2] for which in ("best", "last")] == [
        35,
        30,
    ]


def test_hparams_hold_the_config_and_where_the_latest_attempt_ran(tmp_path):
    folder, board = RunFolder.new(tmp_path / "tracking"), TensorBoardUnderTest(tmp_path)
    first = r.Origin(command=["a.py"], environment={"hosts": "node1", "scheduler_job": "77"})
    deliver(folder, r.Start(), r.Config(text="", parameters={"ITER": 20}), *scalars("loss", (19, 3)), first)
    second = r.Origin(command=["a.py"], environment={"hosts": "node2"})
    deliver(folder, r.Start(iteration=20, rewind=20), second, r.Config(text="", parameters={"ITER": 40}))
    assert board.parameters(folder.id) == {"ITER": "40", "run_environment.hosts": "node2"}
    assert "hosts: node2" in board.texts(folder.id)["run/origin"][-1]
    assert board.scalars(folder.id) == {"loss": [(19, 3)]}


def test_tables_are_rounded_and_a_confusion_matrix_is_shaded_by_row(tmp_path):
    folder, board = RunFolder.new(tmp_path / "tracking"), TensorBoardUnderTest(tmp_path)
    counts = [[9000, 0, 0], [0, 2, 0], [0, 0, 0]]
    deliver(
        folder,
        r.Start(),
        r.Table(iteration=1, name="v/bbox/per class", columns=["AP", "area"], rows=[[100 / 3, 123456.7]]),
        r.Confusion(iteration=1, name="mix", labels=["many", "few", "none"], counts=counts, threshold=0.5),
        r.Scalars(iteration=1, values={f"AP-{number}": number for number in range(1203)}),
    )
    texts = board.texts(folder.id)
    assert texts["v/bbox/per class"] == ["| AP (%) | area |\n| --- | --- |\n| 33.33 | 123457 |"]
    assert texts["mix"][0].startswith("mix (score &#62; 0.5)") and "| few | 0 | 2 | 0 |" in texts["mix"][0]
    assert len(board.scalars(folder.id)) == 1203
    ((_, picture),) = board.images(folder.id)["mix (shares)"]
    colours = sorted(picture.convert("RGB").getcolors(1 << 20), reverse=True)
    (empty, _), (full, _) = [pair for pair in colours if pair[1] != (255, 255, 255)][:2]
    assert full / empty == pytest.approx(2 / 7, rel=0.1), "both classes' cells are as dark as can be"
