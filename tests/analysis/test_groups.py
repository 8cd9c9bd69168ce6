"""Which runs `compare` takes for seeds of one config, and what it says of groups and of data."""

import csv
import io
import json
import math
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from d2_tracking import compare
from d2_tracking.analysis import differences, matches
from d2_tracking.analysis.evaluations import RecordedEvaluation
from d2_tracking.journal.folder import Save
from d2_tracking.journal.records import Config, Dataset, Origin
from tests.support import simulated
from tests.support.written import Written

EARLY = "stopped early at iteration 99: {} has not improved on 9 (iteration 49) in 1 evaluation"


def dataset(name, digest, split="train"):
    return Dataset(iteration=0, name=name, split=split, images=9, objects=20, classes=["cat"], digest=digest)


def origin(*command, commit="", diff=""):
    return Origin(command=["train.py", *command], script="/train.py", commit=commit, diff=diff)


@pytest.fixture
def train(tmp_path):
    """Writes a training of 100 iterations. `score` is its final AP, or its points."""

    def write(name, rate, score, *records, seed=-1, end=("completed",), series="bbox/AP", keys=(), **options):
        config = {"SOLVER.BASE_LR": rate, "SEED": seed, **dict(keys)}
        run = Written(tmp_path / name, config=config, **options).add(*records)
        run.put("total_loss", {99: 1.0}).put(series, score if isinstance(score, dict) else {100: score})
        return run.end(*end) if end else run

    return write


@pytest.fixture
def two_groups(train):
    """Three seeds of 0.02, which score 40, and three of 0.005, which score 30."""
    return [
        train(f"{name}{seed}", rate, score + seed - 1.0, dataset("train", "t"), origin(commit="c"), seed=seed)
        for name, rate, score in (("a", 0.02, 40), ("b", 0.005, 30))
        for seed in range(3)
    ]


def ids(runs):
    return [run.folder.id for run in runs]


def only_group(*runs, **options):
    (group,) = compare(*runs, **options).to_dict()["groups"]
    return group


def words(result):
    return " ".join(str(result).split())


def test_groups_have_a_mean_difference_and_an_interval_over_seeds(two_groups, tmp_path):
    group = only_group(tmp_path)
    margin = 4.849 * math.sqrt(2 / 3)  # Student's t for 2 % with two degrees of freedom.
    assert group.pop("verdict").startswith(
        "Group 2 is worse than Group 1 on these test images, by more than the seeds explain. "
        "The choice of test images is not covered: a0 kept no matches."
    )
    assert group == {
        "runs": ids(two_groups[3:]),
        "baseline": ids(two_groups[:3]),
        "dataset": "val",
        "task": "bbox",
        "AP": -10,
        "low": pytest.approx(-10 - margin, abs=0.001),
        "high": pytest.approx(-10 + margin, abs=0.001),
    }
    assert "Group 2 is better than Group 1" in only_group(tmp_path / "b1", tmp_path)["verdict"]


def test_every_format_leads_with_the_groups(two_groups, train, tmp_path, cli):
    train("single", 0.1, 5.0)
    result = compare(tmp_path)
    for shown in (words(result), result._repr_html_()):
        assert shown.count(" minus ") == 2
        assert shown.index("Group 2 minus Group 1, val/bbox AP: -10.00 (") < shown.index("single minus a0")
        assert "Group 2: 30.00, the mean of b0, b1, b2" in shown
        assert "Group 2 differs from Group 1 in SOLVER.BASE_LR." in shown
    assert len(json.loads(cli("compare", tmp_path, "--json").out)["differences"]) == 6
    rows = csv.DictReader(io.StringIO(cli("compare", tmp_path, "--csv").out))
    found = [(row["group"], row["bbox/AP group difference"]) for row in rows]
    assert found == [("1", "")] * 3 + [("2", "-10.0")] * 3 + [("", "")]


def test_seeds_that_overlap_show_no_difference(train, tmp_path):
    for number, (rate, score) in enumerate([(1, 40.0), (1, 43.0), (2, 42.0), (2, 44.0)]):
        train(str(number), rate, score, series="sem_seg/mIoU")
    group = only_group(tmp_path)
    assert group["low"] < 0 < group["AP"] < group["high"]
    assert group["verdict"].startswith("No difference is shown between Group 2 and Group 1")


def test_kept_matches_add_the_test_images_to_the_interval(train, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    images = simulated.Images(simulated.World(80, skills=(0, 2)), rng)
    for number in range(6):
        kept = images.matches(number // 3, 0, rng)
        score, first_class, _ = simulated.scores(kept)
        run = train(str(number), number // 3, float(score), end=None)
        run.put("bbox/AP-class 0", {100: float(first_class)}).end()
        matches.keep(run.folder, replace(kept, iteration=100, AP=float(score)))
    resample = Mock(wraps=differences._resample_with_progress)
    monkeypatch.setattr(differences, "_resample_with_progress", resample)
    both = only_group(tmp_path)
    assert resample.call_count == 6
    assert both["verdict"] == (
        "Group 2 is better than Group 1, by more than the seeds "
        "and the choice of these 80 test images explain."
    )
    assert "Moved most: class 0 +" in words(compare(tmp_path))
    shutil.rmtree(run.folder.path / "matches")
    seeds_alone = only_group(tmp_path)
    assert both["low"] < seeds_alone["low"] < both["AP"] < seeds_alone["high"] < both["high"]


@pytest.mark.parametrize(
    "options, why",
    [
        ({"seed": 1}, "has the seed of b1"),
        ({"end": ("failed",)}, "failed"),
        ({"end": ("stopped",)}, "stopped"),
        ({"end": None}, "running"),
        ({"iteration": 50}, "continues a training that it has no record of"),
    ],
)
def test_what_is_no_further_seed_is_named(two_groups, train, tmp_path, options, why):
    train("extra", 0.005, 5.0, **options)
    assert only_group(tmp_path)["runs"] == ids(two_groups[3:])
    assert f"Not counted as a seed: extra ({why})." in words(compare(tmp_path))


def test_a_run_given_twice_and_its_branch_are_one_seed(train, tmp_path):
    first, second, other = train("a", 1, 40.0), train("b", 1, 41.0), train("c", 2, 30.0)
    baseline = first.directory, second.directory
    assert compare(*baseline, other.directory, other.directory).to_dict()["groups"] == []
    branch = train("branch", 2, 31.0)
    assert only_group(tmp_path)["AP"] == -10
    _, *rest = branch.path.read_bytes().splitlines(keepends=True)
    branch.path.write_bytes(other.path.read_bytes().splitlines(keepends=True)[0] + b"".join(rest))
    assert compare(tmp_path).to_dict()["groups"] == []


def test_equal_results_without_a_seed_in_the_config_are_one_seed(two_groups, train, tmp_path):
    train("copy", 0.005, 29.0)
    assert "copy (has the very results of b0)" in words(compare(tmp_path))


def test_runs_without_a_training_or_a_config_are_in_no_group(two_groups, train, tmp_path):
    train("evaluation", 0.005, 5.0, role="evaluation")
    for score in (1.0, 2.0):
        Written(tmp_path / f"bare{score}").put("bbox/AP", {100: score}).end()
    assert only_group(tmp_path)["runs"] == ids(two_groups[3:])


def test_a_seed_that_was_judged_earlier_is_left_out(two_groups, train, tmp_path):
    train("early", 0.005, {49: 5.0})
    assert only_group(tmp_path)["AP"] == -10
    assert "Without this evaluation at the same iteration: early" in words(compare(tmp_path))


def test_a_seed_without_a_score_leaves_the_mean_undefined(two_groups, train, tmp_path):
    train("diverged", 0.005, math.nan)
    group = only_group(tmp_path)
    assert group["AP"] is group["low"] is None
    assert group["verdict"] == "There is no interval: diverged has no AP at iteration 100."


@pytest.mark.parametrize(
    "record, what",
    [
        (dataset("train", "other"), "the training data"),
        (origin(commit="later"), "the code"),
        (origin(commit="c", diff="-loss = a\n+loss = b"), "the code"),
        (origin("--augment", commit="c"), "the command line"),
        (origin("--num-gpus", "3", commit="c"), "the command line"),
    ],
)
def test_the_same_config_with_other_data_or_code_is_another_group(two_groups, train, tmp_path, record, what):
    train("extra", 0.005, 5.0, record, seed=3)
    assert only_group(tmp_path)["runs"] == ids(two_groups[3:])
    assert f"extra from b0 in {what}." in words(compare(tmp_path))


@pytest.mark.parametrize(
    "records",
    [
        [],
        [dataset("train", "t"), dataset("val", "v", "test"), dataset("val", "corrected", "test")],
        [origin("--resume", "--config-file", "x.yaml", "SEED", "3", "OUTPUT_DIR", "x", commit="c")],
        [origin("--seed=3", "SOLVER.BASE_LR=0.005", "3", "out/extra", commit="c")],
        [origin(commit="c", diff="--- a/x.py\n+++ b/x.py\n context\n-cfg.SEED = 0\n+cfg.SEED = 3")],
    ],
)
def test_what_is_unknown_or_incidental_does_not_split_a_group(two_groups, train, tmp_path, records):
    extra = train("extra", 0.005, 30.0, *records, seed=3, keys={"SOLVER.CHECKPOINT_PERIOD": 7})
    assert only_group(tmp_path)["runs"] == ids([*two_groups[3:], extra])


def test_a_resume_with_other_settings_is_no_seed_of_them(two_groups, train, tmp_path):
    run = train("resumed", 0.1, 5.0).begin(iteration=50, rewind=50)
    run.add(Config(text="", parameters={"SOLVER.BASE_LR": 0.005, "SEED": 3})).put("bbox/AP", {100: 5.0}).end()
    assert "resumed from b0 in the config before a resume" in words(compare(tmp_path))


def test_a_lazy_configs_seed_is_known(tmp_path):
    for number, (rate, seed) in enumerate([(1, 1), (1, 2), (2, 1), (2, 2), (2, 2)]):
        config = {"optimizer.lr": rate, "train.seed": seed, "train.output_dir": str(number)}
        Written(tmp_path / str(number), config=config).put("bbox/AP", {9: float(number)}).end()
    assert only_group(tmp_path)["AP"] == 2


@pytest.mark.parametrize(
    "at, monitored, claim",
    [
        ("last", None, "Group 2 is better"),
        ("best", None, "2 was chosen as the best of 2 evaluations on these same images"),
        ("last", "test/bbox/AP", "2 was stopped early by its results on these same images"),
        ("last", "val/bbox/AP", "Group 2 is better"),
    ],
)
def test_a_group_that_was_selected_on_the_test_images_is_not_ahead(train, tmp_path, at, monitored, claim):
    options = {"series": "test/bbox/AP", "test_sets": ["val", "test"]}
    end = ("completed", EARLY.format(monitored) if monitored else "")
    for number in range(2):
        train(str(number), 1, 10 + number / 10, **options)
    for number in range(2, 4):
        train(str(number), 2, {49: 51.0 + number / 10, 100: 50 + number / 10}, end=end, **options)
    verdict = only_group(tmp_path, at=at)["verdict"]
    assert verdict.startswith(claim)
    assert ("no claim that Group 2 is ahead" in verdict) == ("better" not in verdict)


@pytest.mark.parametrize("is_by_ap", [True, False])
def test_the_best_checkpoint_stays_selected_in_another_evaluation(train, tmp_path, is_by_ap):
    train("plain", 1, 10.0, series="segm/AP")
    run = train("picked", 2, {49: 49.0 + 2 * is_by_ap, 100: 50.0}, end=None).put("segm/AP", {49: 40.0}).end()
    if not is_by_ap:
        run.folder.note_saved(Save("model_best.pth", iteration=49))
    (difference,) = compare(tmp_path).to_dict()["differences"]
    assert difference["verdict"].endswith("That supports no claim that picked is ahead.")


def test_data_sets_are_shown_where_they_are_known_to_differ(train, tmp_path, cli):
    train("a", 1, 1.0, dataset("nuts", "n" * 16), dataset("val", "v", "test"))
    train("b", 2, 2.0, dataset("nuts", "m" * 16), dataset("bolts", "b"))
    train("old", 3, 3.0)
    assert compare(tmp_path / "a", tmp_path / "old").to_dict()["data"] == {}
    result = compare(tmp_path)
    assert result.to_dict()["data"] == {"nuts": ["n" * 16, "m" * 16, None], "bolts": [None, "b", None]}
    for shown in (words(result), result._repr_html_()):
        assert "data: nuts" in shown and "mmmmmmmm (9 images, 20 objects)" in shown
    rows = csv.DictReader(io.StringIO(cli("compare", tmp_path, "--csv").out))
    assert [row["data: bolts"] for row in rows] == ["", "b", ""]


@pytest.fixture
def meanings(monkeypatch):
    """Maps a run's directory and task to the evaluation's labels and its test settings."""
    known = {}

    def meaning(evaluation):
        return known.get((evaluation.run.folder.path.parents[1].name, evaluation.task), ("", ""))

    monkeypatch.setattr(RecordedEvaluation, "labels", property(lambda self: meaning(self)[0]))
    monkeypatch.setattr(RecordedEvaluation, "explanation", property(lambda self: meaning(self)[1]))
    monkeypatch.setattr(
        RecordedEvaluation, "means_the_same_as", lambda self, other: self.explanation == other.explanation
    )
    return known


def test_one_number_with_two_meanings_is_two_columns(train, tmp_path, cli, meanings):
    meanings["a", "bbox_2"] = "", "a threshold"
    meanings["b", "bbox_2"] = "", "a size"
    for name, score in (("a", 1.0), ("b", 2.0)):
        run = train(name, 1, score, end=None).put("bbox_2/AP", {100: 10 * score})
        run.put("validation/bbox_2/total_loss", {100: score}).end()
    result = compare(tmp_path)
    assert [each["task"] for each in result.to_dict()["differences"]] == ["bbox"]
    for shown in (words(result), result._repr_html_(), " ".join(result.to_dict()["notes"])):
        assert "bbox_2/AP of a: a threshold." in shown
        assert "bbox_2/AP (2) of b: recorded as bbox_2/AP; on val; a size." in shown
    assert result._repr_html_().count("<figure") == 6  # Only the training loss and bbox/AP are shared.
    one, other = csv.DictReader(io.StringIO(cli("compare", tmp_path, "--csv").out))
    assert (one["bbox_2/AP"], one["bbox_2/AP meaning"], one["bbox_2/AP (2)"]) == ("10.0", "a threshold", "")
    assert (other["bbox_2/AP"], other["bbox_2/AP (2)"]) == ("", "20.0")


def test_corrected_labels_pair_with_their_like_under_any_number(train, tmp_path, meanings):
    meanings["new", "bbox"] = meanings["again", "bbox_2"] = "corrected", ""
    meanings["old", "bbox"] = meanings["again", "bbox"] = "first", ""
    train("new", 1, 50.0)
    train("old", 2, 10.0)
    train("again", 3, 20.0, end=None).put("bbox_2/AP", {100: 53.0}).end()
    train("unknown", 4, 51.0)
    result = compare(tmp_path).to_dict()
    assert [(each["label"], each["AP"]) for each in result["differences"]] == [("again", 3), ("unknown", 1)]
    assert any("(2) of old, again is on other labels than new was" in note for note in result["notes"])
    from_unknown = compare(tmp_path / "unknown", tmp_path / "new", tmp_path / "old").to_dict()
    assert [each["label"] for each in from_unknown["differences"]] == ["new"]


def test_two_test_sets_with_the_same_labels_pair_by_name(train, tmp_path, meanings):
    meanings["a", "bbox"] = meanings["b", "bbox"] = "same", ""
    sets = {"test_sets": ["clear", "fog"], "end": None}
    train("a", 1, 50.0, series="clear/bbox/AP", **sets).put("fog/bbox/AP", {100: 20.0})
    train("b", 2, 21.0, series="fog/bbox/AP", **sets).put("clear/bbox/AP", {100: 52.0})
    found = [(each["dataset"], each["AP"]) for each in compare(tmp_path).to_dict()["differences"]]
    assert found == [("clear", 2), ("fog", 1)]


@pytest.mark.parametrize(
    ("evaluated_at", "verdict"),
    [
        (100, "b0 has this result only up to iteration 49"),
        (49, "worse than Group 1 on these test images at it"),
    ],
)
def test_a_result_from_before_the_end_is_not_held_against_a_final_one(train, tmp_path, evaluated_at, verdict):
    for seed in range(3):
        train(f"a{seed}", 0.02, {evaluated_at: 40.0 + seed}, seed=seed)
    for seed in range(3):
        train(f"b{seed}", 0.005, {49: 20.0 + seed}, seed=seed)
    assert verdict in only_group(tmp_path)["verdict"]


def test_any_option_may_name_the_output_directory(train, tmp_path):
    for name, rate, seed in (("a", 1, 0), ("b", 1, 1), ("c", 2, 0), ("d", 2, 1)):
        train(name, rate, rate + seed / 10, replace(origin("--work-dir", name), cwd=str(tmp_path)), seed=seed)
    assert len(only_group(tmp_path)["runs"]) == 2
