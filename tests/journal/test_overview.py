"""The quick reading of a run, against the whole."""

import math
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest

from d2_tracking import Run
from d2_tracking.journal import segment
from d2_tracking.journal.overview import Overview
from d2_tracking.journal.records import Log, Scalars
from tests.support.written import Written

SPARSE = ["bbox/AP", "day/sem_seg/mIoU", "panoptic_seg/PQ", "validation/total_loss"]


@pytest.fixture
def long(tmp_path):
    run, rng = Written(tmp_path), random.Random(0)
    for start, stop in ((0, 4000), (3000, 6000)):
        if start:
            run.end("stopped").begin(iteration=start, rewind=start)
        records = []
        for at in range(start, stop):
            sparse = {name: rng.random() for name in SPARSE if rng.random() < 0.005}
            records.append(Scalars(iteration=at, values={"total_loss": rng.random(), **sparse}))
        run.add(*records)
    return run.add(Log(iteration=6000, text="x" * 100_000))


def test_evaluations_and_the_latest_values_are_exact_and_the_rest_is_a_sample(long):
    whole, quick = Run.open(long.directory).metrics(), Overview(long.folder).series
    assert {name: quick[name] for name in SPARSE} == {name: whole[name] for name in SPARSE}
    assert 300 < len(quick["total_loss"]) < 1500 and set(quick["total_loss"]) < set(whole["total_loss"])
    assert quick["total_loss"][-1] == whole["total_loss"][-1]
    brief = Overview(long.folder, is_brief=True)
    assert {name: brief.series[name] for name in brief.headlines} == {
        name: whole[name] for name in SPARSE[:3]
    }
    assert brief.iteration == 5999


def test_a_spike_that_a_resume_has_abandoned_hides_none_before_it(tmp_path):
    losses = dict.fromkeys(range(20_000), 1.0) | {7001: -3e-7, 7002: math.inf, 7003: 40.0, 7004: 900.0}
    written = Written(tmp_path).put("total_loss", losses)
    run = Overview(written.folder)
    assert (7004, 900) in run.series["total_loss"]
    written.end("stopped").begin(iteration=7004, rewind=7004).put("total_loss", {7004: 1.0})
    run.update()
    for overview in (run, Overview(written.folder)):
        unusual = {at: value for at, value in overview.series["total_loss"] if value != 1}
        assert unusual == {7001: -3e-7, 7002: math.inf, 7003: 40}


def test_an_update_finds_the_spike_among_many_new_points(long):
    run = Overview(long.folder)
    long.put("total_loss", dict.fromkeys(range(6000, 9000), 0.5) | {7777: 12.0})
    run.update()
    assert (7777, 12) in run.series["total_loss"]


def test_a_damaged_line_is_no_spike_and_hides_none(tmp_path):
    written = Written(tmp_path).put("loss", dict.fromkeys(range(20_000), 1.0) | {7001: 5.0, 7002: 2.5})
    written.path.write_bytes(written.path.read_bytes().replace(b'"loss":2.5', b'"loss":9.5'))
    assert max(value for _, value in Overview(written.folder).series["loss"]) == 5


def test_a_page_keeps_the_spike_and_the_nan_of_each_term(tmp_path):
    unusual = {4321: {"loss_café": 800.0}, 9876: {"loss_box": math.nan}}
    usual = {"total_loss": 2.0, "loss_café": 1.0, "loss_box": 1.0}
    Written(tmp_path).add(
        *(Scalars(iteration=at, values=usual | unusual.get(at, {})) for at in range(20_000))
    )
    page = ElementTree.fromstring(Run.open(tmp_path)._repr_html_())
    texts = [text.text for text in page.iter("text")]
    assert "800" in texts and texts.count("×") == 1
    assert "loss_box: 1 (× first nan at 9,876)" in "".join(page.itertext())
    tops = [
        min(float(xy.split(",")[1]) for xy in line.get("points").split()) for line in page.iter("polyline")
    ]
    assert tops == [0, 0, 169.8]


def test_an_update_reads_only_what_is_new_and_waits_for_a_torn_line(long):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    run, line = (
        Overview(long.folder),
        segment.encode_line(Scalars(iteration=6000, values={"total_loss": 0.25})),
    )
    for part, latest in ((line[:30], 5999), (line[30:], 6000)):
        with long.path.open("ab") as file:
            file.write(part)
        before = bytes_read()
        run.update()
        assert bytes_read() - before < 1000
        assert run.iteration == latest


def test_a_later_resume_takes_back_what_was_read(long):
    run = Overview(long.folder)
    long.end("stopped").begin(iteration=1000, rewind=1000)
    run.update()
    assert max(at for points in run.series.values() for at, _ in points) < 1000
