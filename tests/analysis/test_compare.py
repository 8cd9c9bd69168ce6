import csv
import io
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.events import EventStorage

from d2_tracking import Run, compare, track
from d2_tracking.analysis import matches
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.records import Scalars
from tests.features.reports import scenes
from tests.support.in_process import new_process
from tests.support.written import Written, kept_matches

ODD = '=1+1,"<b>[red]$x$\x1b[2J'


@pytest.fixture
def evaluate(in_process, tmp_path):
    """Records evaluations of 30 images. Each model misses the classes, or the images, that it is given."""

    def run(name, misses, dataset="scenes", images=30):
        scenes.register(data := scenes.generate(tmp_path / f"data of {name}", images))
        if dataset != "scenes":
            scenes.register(data, dataset)
        with track(journal_dir=name, name=name), EventStorage() as storage:
            for storage.iter, missed in misses.items():

                def answer(record, missed=missed):
                    found = [(*each["bbox"][:3], each["category_id"], 0.9) for each in record["annotations"]]
                    return [
                        each for each in found if not {scenes.NAMES[each[3]], record["image_id"]} & missed
                    ]

                scenes.evaluate(COCOEvaluator(dataset, ("bbox",)), scenes.Model(answer=answer))
        new_process()
        for each in {"scenes", dataset}:
            DatasetCatalog.remove(each)
            MetadataCatalog.remove(each)
        return name

    return run


def only_difference(*runs, **options):
    (difference,) = compare(*runs, **options).to_dict()["differences"]
    return difference


def test_a_difference_is_the_runs_ap_minus_the_baselines_and_names_the_class_that_moved(evaluate):
    weak, strong = evaluate("weak", {9: {scenes.NAMES[1]}}), evaluate("strong", {9: {3}})
    found = only_difference(weak, Run.open(strong))
    scores = [Run.open(each).summary["bbox/AP"] for each in (weak, strong)]
    assert (found["run"], found["dataset"], found["task"]) == (Run.open(strong).id, "scenes", "bbox")
    assert found["AP"] == scores[1] - scores[0]
    assert 0 < found["low"] < found["AP"] < found["high"]
    moved = found["per_class"][0]
    assert moved["class"] == scenes.NAMES[1] and 70 < moved["low"] < moved["AP"] < moved["high"]
    assert found["verdict"].startswith("The checkpoint of strong scores higher than that of weak on these 30")
    assert found == only_difference(weak, strong)  # It is seeded.
    back = only_difference(strong, weak)
    assert (back["low"], back["high"]) == pytest.approx((-found["high"], -found["low"]))
    assert "weak scores lower than that of strong" in back["verdict"]


def test_a_difference_within_chance_is_no_verdict(evaluate):
    one, other = evaluate("one", {9: {3, 4}}), evaluate("other", {9: {5}})
    assert "These 30 test images cannot tell the checkpoints" in only_difference(one, other)["verdict"]
    same = only_difference(one, one)
    assert same["low"] < same["AP"] == 0 < same["high"]  # Other images might tell them apart.


def test_at_best_takes_each_runs_best_evaluation(evaluate):
    runs = evaluate("steady", {9: set(range(12))}), evaluate("peaked", {9: set(), 19: set(range(25))})
    assert only_difference(*runs)["high"] < 0 < only_difference(*runs, at="best")["low"]
    assert compare(*runs, at="best").to_dict()["runs"][1]["evaluated_at"] == {"bbox/AP": 9}


def test_the_best_of_several_evaluations_may_be_behind_but_never_ahead(evaluate):
    peaked = evaluate("peaked", {9: set(range(12)), 19: set(range(20))})
    weak, strong = evaluate("weak", {9: set(range(26))}), evaluate("strong", {9: set()})
    for order in ((weak, peaked), (peaked, weak)):
        assert only_difference(*order, at="best")["verdict"] == (
            "peaked was chosen as the best of 2 evaluations on these same images, which flatters it. "
            "That supports no claim that peaked is ahead."
        )
    behind = only_difference(strong, peaked, at="best")
    assert "peaked scores lower" in behind["verdict"]
    assert behind["AP"] - behind["low"] > 1.1 * (behind["high"] - behind["AP"])


def test_the_seed_is_mentioned_once(evaluate):
    shown = str(compare(*(evaluate(f"run{count}", {9: set(range(count))}) for count in (0, 10, 20))))
    assert shown.count(" minus ") == 2 and shown.count("or more seeds") == 1
    assert "better" not in shown and "worse" not in shown


def test_the_images_that_changed_most_are_listed_with_each_runs_mistakes(evaluate):
    runs = evaluate("one", {9: {3, 4}}), evaluate("other", {9: {4, 7}})
    assert only_difference(*runs)["images"] == [
        {"file": "7.png", "missed": [0, 4], "false": [0, 0]},
        {"file": "3.png", "missed": [4, 0], "false": [0, 0]},
    ]
    shown = str(compare(*runs))
    assert "More mistakes on: 7.png (missed 0 to 4, false 0 to 0)" in shown
    assert "Fewer mistakes on: 3.png (missed 4 to 0, false 0 to 0)" in shown
    assert "<td>7.png</td>" in compare(*runs)._repr_html_()
    assert only_difference(runs[0], runs[0])["images"] == []


def test_few_images_and_matches_without_file_names_still_tell_which_changed(evaluate):
    runs = evaluate("one", {9: {3}}, images=5), evaluate("other", {9: set()}, images=5)
    assert [image["file"] for image in only_difference(*runs)["images"]] == ["3.png"]
    for (folder,) in map(find_runs, runs):
        matches.keep(folder, replace(kept_matches(folder, "scenes", "bbox"), files=[]))
    assert [image["file"] for image in only_difference(*runs)["images"]] == ["image 3"]


def test_mistakes_are_counted_at_each_runs_own_best_threshold(evaluate):
    runs = evaluate("one", {9: {3}}), evaluate("other", {9: {3}})
    (folder,) = find_runs("other")
    kept = kept_matches(folder, "scenes", "bbox")
    matches.keep(folder, replace(kept, detection_score=kept.detection_score / 4))
    assert only_difference(*runs)["images"] == []
    outcome = kept.outcome.copy()
    outcome[:, kept.detection_image == kept.images.index(8)] = 0
    matches.keep(folder, replace(kept, outcome=outcome))
    assert only_difference(*runs)["images"] == [{"file": "8.png", "missed": [0, 4], "false": [0, 4]}]


@pytest.fixture
def ranked(tmp_path):
    for name, ap, ap50, loss in (("a", 20, 60, 0.3), ("b", math.nan, 0, 0.4), ("c", 30, 50, 0.2)):
        run = Written(tmp_path / name, config={"KEY": name}, tags=[name, "=all"])
        run.put("lr", {9: loss}).put("total_loss", dict.fromkeys(range(10, 30), loss))
        run.add(Scalars(iteration=29, values={"bbox/AP": ap, "bbox/AP50": ap50})).end()
    Written(tmp_path / "d", config={"KEY": "d"})
    return tmp_path


@pytest.mark.parametrize(
    "series, order", [("bbox/AP", "cabd"), ("bbox/AP50", "acbd"), ("total_loss", "cabd"), ("lr", "bacd")]
)
def test_sorting_lists_the_best_first_and_keeps_the_baseline(ranked, cli, series, order):
    result = json.loads(cli("compare", ranked, "--sort", series, "--json").out)
    assert [run["label"] for run in result["runs"]] == result["config"]["KEY"] == list(order)
    assert {each["label"]: each["AP"] for each in result["differences"]} == {"b": None, "c": 10}
    assert result["notes"][0] == f"Sorted by {series}. The baseline is a."
    rows = list(csv.DictReader(io.StringIO(cli("compare", ranked, "--sort", series, "--csv").out)))
    assert [row["run"] for row in rows] == list(order) and rows[0][series]
    assert cli("compare", ranked, "--sort", series).out.partition("Sorted")[0].split().count(series) == 1


def test_sorting_ranks_only_scores_of_one_meaning(ranked, cli):
    elsewhere = Written(ranked / "e", test_sets=["test"])
    elsewhere.add(Scalars(iteration=9, values={"bbox/AP": 99, "bbox/AP50": 99}))
    for series, place in (("bbox/AP", -1), ("bbox/AP50", -1), ("bbox/AP (2)", 0)):
        result = json.loads(cli("compare", ranked, "--sort", series, "--json").out)
        assert result["runs"][place]["label"] == "e"
    assert "such as bbox/AP, bbox/AP (2), total_loss" in cli("compare", ranked, "--sort", "AP", code=2).err


def test_tags_are_given_in_every_form(ranked, cli):
    assert [run["tags"] for run in compare(ranked).to_dict()["runs"]][2:] == [["c", "=all"], []]
    for shown in (
        cli("compare", ranked).out,
        cli("compare", ranked, "--csv").out,
        cli("show", ranked / "c").out,
    ):
        assert "c, =all" in shown
    assert json.loads(cli("show", ranked / "c", "--json").out)["tags"] == ["c", "=all"]


def test_matches_of_another_ap_give_no_interval(evaluate):
    runs = evaluate("one", {9: {3}}), evaluate("other", {9: set()})
    (folder,) = find_runs("other")
    matches.keep(folder, replace(kept_matches(folder, "scenes", "bbox"), AP=50.0))
    assert "the matches of other give an AP of 50.00, not 100.00" in only_difference(*runs)["verdict"]


def test_the_same_labels_under_another_name_are_paired(evaluate):
    found = only_difference(evaluate("one", {9: {3}}), evaluate("other", {9: set()}, dataset="renamed"))
    assert found["dataset"] == "scenes" and found["high"] > 0


@pytest.mark.parametrize(
    "harm, why",
    [
        (lambda file: shutil.rmtree(file.parent), "other kept no matches"),
        (lambda file: file.write_bytes(file.read_bytes()[:500]), "other kept no matches"),
        (lambda file: file.write_bytes(bytes(400) + file.read_bytes()[400:]), "cannot be read"),
    ],
)
def test_without_matches_there_is_a_difference_but_no_interval(evaluate, in_process, harm, why):
    runs = evaluate("one", {9: {scenes.NAMES[0]}}), evaluate("other", {9: set()})
    harm(next((in_process / "other").rglob("*.npz")))
    found = only_difference(*runs)
    assert found["AP"] > 0 and found["low"] is found["high"] is None and why in found["verdict"]
    assert found["per_class"][0] == {
        "class": scenes.NAMES[0],
        "AP": pytest.approx(100),
        "low": None,
        "high": None,
    }


def test_a_checkpoints_evaluation_gives_the_final_one_its_matches(evaluate):
    runs = evaluate("one", {9: {3}}), evaluate("other", {9: set(), 10: set()})
    (final,) = Path("other").rglob("0000010.npz")
    final.unlink()
    assert only_difference(*runs)["high"] > 0
    worse = evaluate("worse", {9: set(), 10: {5}})
    next(Path(worse).rglob("0000010.npz")).unlink()
    assert "matches of iteration 9, but not of 10" in only_difference(runs[0], worse)["verdict"]


def test_other_images_are_not_subtracted_and_too_few_get_no_interval(evaluate):
    one, other = evaluate("one", {9: set()}), evaluate("other", {9: set()}, images=5)
    result = compare(one, other).to_dict()
    assert result["differences"] == []
    assert "bbox/AP (2) of other is on other labels than one was tested on" in result["notes"][1]
    assert "at least 10 test images" in only_difference(other, other)["verdict"]


@pytest.fixture
def sweep(tmp_path):
    for rate, score in ((0.02, 30.0), (0.01, 32.5), (0.04, math.nan)):
        run = Written(tmp_path / f"lr{rate}", config={"SOLVER.BASE_LR": rate, "SOLVER.STEPS": [5, 9]})
        run.put("total_loss", {19: 2.0, 39: 1.5}).put("bbox/AP", {19: 10.0, 40: score})
        run.put("bbox/AP-cat", {40: 2 * score}).end()
    return tmp_path


def test_the_table_has_only_the_keys_that_differ(sweep, cli):
    result = json.loads(cli("compare", sweep, "--json").out, parse_constant=pytest.fail)
    assert result == compare(sweep).to_dict()
    assert result["config"] == {"SOLVER.BASE_LR": [0.02, 0.01, 0.04]}
    assert [run["metrics"]["bbox/AP"] for run in result["runs"]] == [30, 32.5, None]
    assert [each["AP"] for each in result["differences"]] == [2.5, None]
    assert result["differences"][0]["per_class"] == [{"class": "cat", "AP": 5, "low": None, "high": None}]
    lines = cli("compare", sweep).out.splitlines()
    assert lines[0].split() == ["run", "status", "iteration", "total_loss", "bbox/AP", "SOLVER.BASE_LR"]
    assert lines[3].split() == ["lr0.01", "completed", "39", "1.5", "32.5", "0.01"]
    assert "lr0.01 minus lr0.02, val/bbox AP: +2.50" in lines
    rows = list(csv.DictReader(io.StringIO(cli("compare", sweep, "--csv").out)))
    assert [(row["SOLVER.BASE_LR"], row["bbox/AP difference"]) for row in rows[:2]] == [
        ("0.02", ""),
        ("0.01", "2.5"),
    ]


def test_a_directory_stands_for_its_latest_run_and_a_parent_for_all(sweep):
    def labels(*runs):
        return [run["label"] for run in compare(*runs).to_dict()["runs"]]

    assert labels(sweep / "lr0.04", sweep) == ["lr0.04", "lr0.02", "lr0.01"]
    Written(sweep / "lr0.02", "again").end()
    assert labels(sweep / "lr0.01", sweep / "lr0.02") == ["lr0.01", "again"]
    assert labels(sweep / "lr0.02") == ["lr0.02", "again"]
    assert labels(*(Written(sweep / each / "output").directory for each in "ab")) == ["a/output", "b/output"]


def test_a_parents_own_run_hides_none_below_it(sweep, cli):
    Written(sweep, "old").end()
    Written(sweep, "own").end()

    def labels(*runs, code=0):
        return [run["label"] for run in json.loads(cli("compare", *runs, "--json", code=code).out)["runs"]]

    assert labels(sweep) == ["lr0.02", "lr0.01", "lr0.04", "old", "own"]
    assert labels(sweep / "lr0.01", sweep) == ["lr0.01", "own", "lr0.02", "lr0.04"]
    (sweep / "config.yaml").touch()
    (sweep / "inference").mkdir()
    pattern = sorted(set(sweep.glob("*")) - {sweep / "tracking"})
    assert labels(*pattern, code=1) == ["lr0.01", "lr0.02", "lr0.04"]
    assert labels(*sorted(sweep.glob("*")), code=1) == ["lr0.01", "lr0.02", "lr0.04", "own"]


def test_an_untracked_job_is_named_with_its_cure(sweep, cli):
    for job in ("stock", "lr0.02"):
        (sweep / job).mkdir(exist_ok=True)
        (sweep / job / "metrics.json").touch()
    note = compare(sweep).to_dict()["notes"][0]
    assert note == f"Left out until `d2-tracking import` makes their runs: {sweep / 'stock'}."
    for command in ("show", "compare"):
        assert "`d2-tracking import`" in cli(command, sweep / "stock", code=2).err


def test_no_progress_bar_is_left_in_a_notebook(evaluate, monkeypatch, capsys):
    runs = evaluate("one", {9: set()}), evaluate("two", {9: {3}})
    monkeypatch.setenv("FORCE_COLOR", "1")  # As the kernel does.
    capsys.readouterr()
    assert "95 % intervals" in compare(*runs)._repr_html_()
    assert capsys.readouterr().err == ""


def test_runs_that_cannot_be_compared_are_named(sweep):
    Written(sweep / "elsewhere", test_sets=["test"]).put("bbox/AP", {9: 50.0})
    Written(sweep / "young", config={"SOLVER.BASE_LR": 0.02, "SOLVER.STEPS": [5, 9]})
    result = compare(sweep / "lr0.02", sweep / "elsewhere", sweep / "young").to_dict()
    assert result["differences"] == [] and result["config"] == {}
    assert result["notes"] == [
        "bbox/AP (2) of elsewhere: recorded as bbox/AP; on test.",
        "Not evaluated with any data set, task and settings that lr0.02 was: elsewhere, young.",
        "Recorded without a config: elsewhere.",
        "Not counted as a seed: young (running).",
    ]
    assert "young, has no evaluation" in str(compare(sweep / "young", sweep))


def test_several_test_sets_and_segmentation_are_compared_each_with_its_like(tmp_path):
    for name, gain in (("one", 0), ("other", 1)):
        run = Written(tmp_path / name, test_sets=["day", "night/val"])
        run.put("day/bbox/AP", {9: 10.0 + gain}).put("night/val/sem_seg/mIoU", {9: 10.0 - 2 * gain})
    found = [
        (d["dataset"], d["task"], d["metric"], d["AP"]) for d in compare(tmp_path).to_dict()["differences"]
    ]
    assert found == [("day", "bbox", "AP", 1), ("night/val", "sem_seg", "mIoU", -2)]


@pytest.mark.parametrize("keys", [3, 12])
def test_a_wide_table_loses_nothing_at_80_columns(tmp_path, cli, keys):
    for run in range(4):
        Written(
            tmp_path / f"run{run}",
            config={f"MODEL.A_LONG_KEY_{key}": f"value-{run}-{key}" * 2 for key in range(keys)},
        )
    out = cli("compare", tmp_path).out
    assert max(map(len, out.splitlines())) <= 80
    assert all(f"value-{run}-{key}" * 2 in out for run in range(4) for key in range(keys))


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path, cli):
    for number, name in enumerate([ODD, "plain"]):
        run = Written(tmp_path / str(number), name, config={"@KEY": f"-{name}", "N": -number})
        run.put("total_loss", {9: 2.0, 19: 1.0}).put("bbox/AP", {19: 5.0}).put(
            "bbox/AP-<i>", {19: 1.0 + number}
        )
    spelled = ODD.replace("\x1b", "\\x1b")
    out = cli("compare", tmp_path).out
    assert spelled in out and "\x1b" not in out
    headings, first, second = csv.reader(io.StringIO(cli("compare", tmp_path, "--csv").out))
    assert first[0] == f"'{spelled}"
    assert [second[headings.index(key)] for key in ("'@KEY", "N")] == ["'-plain", "-1"]

    cli("compare", tmp_path, "--html", file := tmp_path / "new" / "page.html")
    page = ElementTree.fromstring(file.read_text(encoding="utf-8"))
    assert spelled in [cell.text for cell in page.iter("td")]
    assert "Moved most: <i> +1.00" in "".join(page.itertext())
    assert [len(list(figure.iter("polyline"))) for figure in page.iter("figure")] == [2, 2]
    assert not [each for each in page.iter() if each.tag == "script" or {"src", "href"} & set(each.attrib)]
    assert compare(tmp_path)._repr_html_() in file.read_text(encoding="utf-8")


def test_wrong_arguments_are_named(sweep, cli):
    with pytest.raises(ValueError, match='"last" or "best"'):
        compare(sweep, at="first")
    with pytest.raises(TypeError, match=r"compare\(\*runs\)"):
        compare(Run.find(sweep))
    with pytest.raises(ValueError, match="recorded nothing"):
        compare(sweep, Run(lambda: None))
    assert "nowhere does not exist" in cli("compare", sweep, sweep / "nowhere", code=2).err
