"""What results are called, so that none replaces another."""

import os

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig
from detectron2.data import (
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.engine import BestCheckpointer, default_setup
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.utils.events import EventStorage, JSONWriter

from d2_tracking import Run, TensorBoardWriter, TrackingEvaluator, track
from d2_tracking.capture.facts import ConfigSnapshot
from d2_tracking.core.naming import Name, names_in
from d2_tracking.journal import records
from d2_tracking.journal.meanings import Meaning, settings_in
from tests.features.reports import scenes
from tests.support.in_process import new_process
from tests.support.jobs import stock_metrics
from tests.support.scripts import (
    Net,
    Score,
    Trainer,
    aps,
    config,
    evaluate,
    events,
    legend,
    loaded,
    plain_loop,
    runs,
)

pytestmark = pytest.mark.usefixtures("in_process")


def evaluation_only(checkpoint, value, *opts):
    new_process()
    with track():
        default_setup(config("out", *opts), None)
        evaluate(loaded(f"out/{checkpoint}.pth"), value)


def test_each_way_of_testing_keeps_one_number_across_processes(caplog):
    with track():
        Trainer(config()).fit()
    evaluation_only("model_final", 3, "INPUT.MIN_SIZE_TEST", 30)
    evaluation_only("model_0000019", 4, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7)
    evaluation_only("model_0000019", 5, "INPUT.MIN_SIZE_TEST", 30)
    evaluation_only("model_0000019", 60, "SOLVER.BASE_LR", 1.0, "MODEL.WEIGHTS", "out/model_0000019.pth")
    evaluation_only("model_0000019", 61)
    assert aps(Run.open("out")) == {
        "bbox/AP": [(19, 60), (40, 60)],
        "bbox_2/AP": [(19, 5), (39, 3)],
        "bbox_3/AP": [(19, 4)],
        "bbox_4/AP": [(19, 61)],
    }
    assert (
        sum(record.iteration == 19 and "bbox/AP" in record.values for record in events(records.Scalars)) == 1
    )
    smaller = "INPUT.MIN_SIZE_TEST = 30, not 60"
    assert [(row["name"], row["weights"], row["config differences"]) for row in legend()] == [
        ("bbox", "model_0000019.pth", ""),
        ("bbox", "the model in training", ""),
        ("bbox_2", "model_0000019.pth", smaller),
        ("bbox_2", "model_final.pth", smaller),
        ("bbox_3", "model_0000019.pth", "MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.7, not 0.05"),
        ("bbox_4", "model_0000019.pth", ""),
    ]
    assert {(row["data set"], row["command"]) for row in legend()} == {("val", "train.py --mine")}
    assert (
        caplog.text.count(f"At iteration 39, bbox_2 stands for model_final.pth on val, with {smaller}.") == 1
    )


def test_a_notebooks_edited_config_counts():
    cell = {"cfg": config(), "inference_on_dataset": inference_on_dataset, "Score": Score}
    with track():
        Trainer(cell["cfg"]).fit()
    cell["cfg"].MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.7
    with track():
        cell["model"] = loaded("out/model_final.pth")
        exec("inference_on_dataset(model, [[{}]], Score(7))", cell)
    assert aps(Run.open("out"))["bbox_2/AP"] == [(39, 7)]


def test_the_config_that_names_the_weights_counts_whatever_it_is_called():
    with track():
        Trainer(config()).fit()
    new_process()
    mine = config("elsewhere", "MODEL.WEIGHTS", "out/model_final.pth", "INPUT.MIN_SIZE_TEST", 30)
    cell = {"cfg": config(), "mine": mine, "model": loaded(mine.MODEL.WEIGHTS), "Score": Score}
    with track():
        exec(
            "inference_on_dataset(model, [[{}]], Score(7))",
            cell | {"inference_on_dataset": inference_on_dataset},
        )
    assert aps(Run.open("out"))["bbox_2/AP"] == [(39, 7)]


def test_another_trials_config_is_not_held_against_a_model():
    with track():
        models = [Trainer(config("out", "MODEL.RESNETS.DEPTH", depth)).fit() for depth in (18, 34)]
        evaluate(models[0], 7, "test")

    assert aps(runs()[0]) == {"bbox/AP": [(19, 60), (40, 60)], "test/bbox/AP": [(39, 7)]}


@pytest.mark.parametrize(
    ("key", "value", "counts"),
    [
        ("INPUT.MAX_SIZE_TEST", 1, True),
        ("INPUT.FORMAT", "RGB", True),
        ("MODEL.RPN.NMS_THRESH", 0.1, True),
        ("TEST.DETECTIONS_PER_IMAGE", 1, True),
        ("model.roi_heads.box_predictor.test_score_thresh", 0.5, True),
        ("dataloader.test.mapper.image_format", "RGB", True),
        ("INPUT.MIN_SIZE_TRAIN", (1,), False),
        ("MODEL.RPN.POST_NMS_TOPK_TRAIN", 1, False),
        ("MODEL.RPN.LOSS_WEIGHT", 2.0, False),
        ("MODEL.RPN.SMOOTH_L1_BETA", 0.1, False),
        ("MODEL.ROI_HEADS.IOU_THRESHOLDS", [0.6], False),
        ("MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS", (1.0, 1.0, 1.0, 1.0), True),
        ("model.roi_heads.proposal_matcher.thresholds", [0.6], False),
        ("MODEL.DEVICE", "cuda:1", False),
        ("DATASETS.TEST", ("other",), False),
        ("TEST.EVAL_PERIOD", 1, False),
        ("TEST.AUG.ENABLED", True, False),
        ("dataloader.test.num_workers", 7, False),
        ("dataloader.evaluator.output_dir", "elsewhere", False),
        ("train.init_checkpoint", "a.pth", False),
    ],
)
def test_only_keys_that_bear_on_testing_are_differences(shapes, key, value, counts):
    cfg = config() if key[0].isupper() else LazyConfig.load(str(shapes / "tiny_lazy.py"))
    before = ConfigSnapshot(cfg).parameters
    if key[0].isupper():
        cfg.merge_from_list([key, value])
    else:
        LazyConfig.apply_overrides(cfg, [f"{key}={value}"])
    before, after = (Meaning(settings=settings_in(each)) for each in (before, ConfigSnapshot(cfg).parameters))
    assert (key in after.changed_keys(before)) == counts


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"bbox/AP": 1}, Name()),
        ({"bbox_student/AP": 1, "bbox/AP": 3}, Name(after="_student")),
        ({"ema/bbox/AP": 1, "ema/bbox/AP50": 2}, Name("ema/")),
        ({"mine/AP": 1, "mine/AP50": 2}, Name("mine/", omitted="bbox")),
        ({"mine/AP": 1}, None),
        ({"bbox/AP": 1, "bbox/AP50": 3}, None),
    ],
)
def test_the_name_in_a_storage_is_found_by_the_values(stored, expected):
    assert names_in(stored, {"bbox/AP": 1, "bbox/AP50": 2}) == ([expected] if expected else [])


@pytest.mark.parametrize("at", [0, 19])
@pytest.mark.parametrize("inside", [True, False])
def test_results_that_a_script_also_writes_itself_arrive_once(at, inside):
    with track():
        Trainer(config()).fit()
    with track():
        default_setup(config("out", "INPUT.MIN_SIZE_TEST", 30), None)
        model, writer = loaded("out/model_0000019.pth"), TensorBoardWriter("out")
        results = None if inside else evaluate(model, 7)
        with EventStorage(at if inside else 19) as storage:
            storage.put_scalar("bbox/AP", (results or evaluate(model, 7))["bbox"]["AP"])
            writer.write()
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60)], "bbox_2/AP": [(19, 7)]}


@pytest.mark.parametrize("writes_each", [True, False])
def test_the_results_of_all_folds_in_one_storage_stay_with_their_folds(writes_each):
    with track():
        models = [plain_loop(f"fold{fold}") for fold in range(3)]
        writer = JSONWriter("summary.json")
        with EventStorage() as storage:
            for storage.iter, model in enumerate(models):
                results = evaluate(model, storage.iter + 1)["bbox"]
                storage.put_scalars(**{f"bbox/{name}": value for name, value in results.items()})
                if writes_each or storage.iter == 2:
                    writer.write()
    assert [[aps(run) for run in runs(f"fold{n}")] for n in range(3)] == [
        [{"bbox/AP": [(39, n)]}] for n in (1, 2, 3)
    ]
    assert not os.path.exists("tracking")


def test_a_writer_alone_replaces_no_result_either():
    with track():
        Trainer(config()).fit()
    for value in (7, 8, 7, 60):
        new_process()
        with EventStorage(19) as storage:
            storage.put_scalars(**{"bbox/AP": value, "bbox/AP50": 120})
            TensorBoardWriter("out").write()
    run = Run.open("out")
    assert aps(run) == {"bbox/AP": [(19, 60), (40, 60)], "bbox_2/AP": [(19, 7)], "bbox_3/AP": [(19, 8)]}
    assert (run.status, run.metrics()["bbox_3/AP50"]) == ("completed", [(19, 120)])


def test_the_trained_model_has_the_plain_name_whichever_is_evaluated_first():
    def evaluate_some(storage):
        if storage.iter % 10 == 9:
            evaluate(teacher, 0)
        if storage.iter % 20 == 9:
            evaluate(model, 0 if storage.iter < 20 else 5)

    model, teacher = Net(), Net()
    with track():
        plain_loop(model=model, each_step=evaluate_some)
    assert aps(Run.open("out")) == {
        "bbox/AP": [(9, 0), (29, 5)],
        "bbox_2/AP": [(9, 0), (19, 0), (29, 0), (39, 0)],
    }
    assert [row["weights"] for row in legend()] == ["the model in training", "a second model (Net)"]


@pytest.mark.parametrize("saves", [True, False])
def test_a_teacher_never_takes_the_students_name(saves):
    def evaluate_one(storage):
        if storage.iter in (9, 19):
            evaluate(teacher if storage.iter == 9 else student, 100 - storage.iter)

    torch.save({"model": Net().state_dict()}, "teacher.pth")
    with track():
        student, teacher = loaded("teacher.pth"), loaded("teacher.pth")
        plain_loop(model=student, each_step=evaluate_one, saves=saves)
    assert aps(Run.open("out")) == {"bbox_2/AP": [(9, 91)], "bbox/AP": [(19, 81)]}
    assert legend()[1]["weights"] == "a second model (teacher.pth)"


def test_a_second_model_that_is_evaluated_more_often_stays_out_of_the_first_ones_curve():
    def each_step(iteration):
        trainer.average.bias.data += 1
        if iteration % 10 == 9:
            evaluate(trainer.average, 100)

    trainer = Trainer(config(), each_step)
    trainer.average = Net()
    with track():
        trainer.fit()
        evaluate(trainer.average, 101, "test"), evaluate(trainer.model, 61, "test")
    assert aps(Run.open("out")) == {
        "bbox/AP": [(19, 60), (40, 60)],
        "bbox_2/AP": [(at, 100) for at in (9, 19, 29, 39)],
        "test/bbox/AP": [(39, 61)],
        "test/bbox_2/AP": [(39, 101)],
    }
    assert events(records.Checkpoint)[0].metrics["bbox/AP"] == 60


def test_a_loop_that_evaluates_only_its_average_has_the_plain_name():
    average = Net()
    with track():
        plain_loop(each_step=lambda storage: storage.iter == 25 and evaluate(average, 7))
    assert aps(Run.open("out")) == {"bbox/AP": [(25, 7)]} and legend()[0]["weights"] == "a second model (Net)"


@pytest.mark.parametrize("trains_the_whole", [True, False])
def test_the_student_of_an_ensemble_stays_out_of_the_teachers_curve_in_a_later_job(trains_the_whole):
    class Ensemble(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = Net(), Net()

        def forward(self, batch):
            return self.student(batch)

    class Both(Trainer):
        build_model = classmethod(lambda cls, cfg: both if trains_the_whole else both.student)

        def test(self, cfg, model):
            return {"bbox_student": evaluate(both.student, 1)["bbox"], **evaluate(both.teacher, 2)}

    both = Ensemble()
    with track():
        trainer = Both(config())
        trainer.checkpointer.model = both
        trainer.fit()
    new_process()
    with track():
        DetectionCheckpointer(model := Ensemble()).load("out/model_final.pth")
        evaluate(model.student, 3), evaluate(model.teacher, 2)
    assert aps(Run.open("out")) == {
        "bbox_student/AP": [(19, 1), (40, 1)],
        "bbox/AP": [(19, 2), (40, 2)],
        "bbox_2/AP": [(39, 3)],
    }
    (weights,) = [row["weights"] for row in legend() if row["name"] == "bbox_2"]
    assert weights == "student of " * trains_the_whole + "model_final.pth"


class Detector(Net):
    """Its validation loss is its bias, and it finds nothing while that is negative."""

    def forward(self, batch):
        if self.training:
            return {"loss": self.bias.sum() + 0 * self.weight.sum()}
        return scenes.Model(answer=scenes.sloppy if self.bias > 0 else lambda record: [])(batch)


class Averaging(Trainer):
    """Evaluates a good model and its poor average. `arrange` makes one dict of their results."""

    build_model = classmethod(lambda cls, cfg: Detector())
    build_train_loader = classmethod(lambda cls, cfg: build_detection_train_loader(cfg, mapper=dict))
    build_test_loader = classmethod(
        lambda cls, cfg, name: build_detection_test_loader(cfg, name, mapper=dict)
    )
    build_evaluator = classmethod(lambda cls, cfg, name: COCOEvaluator(name, ("bbox",)))

    def __init__(self, arrange, average_first=False, swaps=False):
        sets = ["DATASETS.TRAIN", ("scenes",), "DATASETS.TEST", ("scenes",), "DATALOADER.NUM_WORKERS", 0]
        super().__init__(
            config("out", *sets, "SOLVER.MAX_ITER", 4, "TEST.EVAL_PERIOD", 2, "SOLVER.BASE_LR", 0.0)
        )
        self.arrange, self.order, self.swaps = arrange, (-1, 1) if average_first else (1, -1), swaps
        self.model.bias.data.fill_(1)

    def test(self, cfg, model):
        results = {}
        for bias in self.order:
            chosen = model if self.swaps or bias > 0 else Detector()
            chosen.bias.data.fill_(bias)
            results[bias] = super().test(cfg, chosen)
        model.bias.data.fill_(1)
        return self.arrange(results[1], results[-1])


@pytest.mark.parametrize("swaps", [False, True], ids=["second model", "swapped in"])
@pytest.mark.parametrize("average_first", [False, True], ids=["own first", "average first"])
@pytest.mark.parametrize(
    ("arrange", "own", "average"),
    [
        (lambda own, average: {"bbox_student": own["bbox"], **average}, "bbox_student", "bbox"),
        (lambda own, average: {**own, "ema": average}, "bbox", "ema/bbox"),
        (lambda own, average: average, "bbox_2", "bbox"),
    ],
    ids=["student", "prefix", "average alone"],
)
def test_scalars_report_validation_loss_and_checkpoint_name_their_model(
    scenes_set, arrange, own, average, average_first, swaps
):
    with track(validation_loss=True):
        Averaging(arrange, average_first, swaps).fit()
    run = Run.open("out")
    metrics, stock = run.metrics(), stock_metrics("out")
    losses = {name: f"validation/{name}/total_loss".replace("n/bbox/", "n/") for name in (own, average)}
    assert set(aps(run)) == {f"{own}/AP", f"{average}/AP"}
    assert {name: points for name, points in metrics.items() if name.endswith("/total_loss")} == {
        losses[own]: [(1, 1), (4, 1)],
        losses[average]: [(1, -1), (4, -1)],
    }
    assert [stock[losses[name]][-1] for name in (own, average)] == [(4, 1), (4, -1)]
    assert metrics[f"{own}/AP"][0][1] > 0 and max(row["AP"] or 0 for row in run.per_class("scenes", own)) > 0
    assert max(row["AP"] or 0 for row in run.per_class("scenes", average)) == 0
    assert len({image.name for image in events(records.Image) if image.name.endswith("/1")}) == 4
    (final,) = events(records.Checkpoint)
    assert (final.metrics[f"{own}/AP"], final.metrics[losses[own]]) == (metrics[f"{own}/AP"][-1][1], 1)
    assert own == "bbox" or "validation/total_loss" not in final.metrics
    weights = {row["name"]: row["weights"] for row in legend()}
    assert weights[own] == "the model in training" != weights[average]


def test_a_hook_reads_the_validation_loss_of_its_own_iteration(scenes_set):
    trainer = Averaging(lambda own, average: {**own, "ema": average})
    trainer.register_hooks(
        [best := BestCheckpointer(2, trainer.checkpointer, "validation/total_loss", "min")]
    )
    with track(validation_loss=True, evaluation_report=False):
        trainer.fit()
    assert (best.best_metric, best.best_iter) == (1, 1)


def test_with_a_writer_alone_the_report_has_the_name_of_its_scalars(scenes_set):
    class ByHand(Averaging):
        build_evaluator = classmethod(
            lambda cls, cfg, name: [COCOEvaluator(name, ("bbox",)), TrackingEvaluator(name)]
        )

        def build_writers(self):
            return [TensorBoardWriter(self)]

    ByHand(lambda own, average: {"bbox_student": own["bbox"], **average}).fit()
    run = Run.open("out")
    best = [max(row["AP"] or 0 for row in run.per_class("scenes", task)) for task in ("bbox_student", "bbox")]
    assert best[0] > 0 == best[1]


def test_an_evaluator_alone_keeps_a_training_in_one_run(scenes_set):
    def each_step(storage):
        if storage.iter % 20 == 19:
            scenes.evaluate(TrackingEvaluator("scenes", "out"))

    plain_loop(each_step=each_step)
    assert [table.iteration for table in events(records.Table) if "bbox/per class" in table.name] == [19, 39]
    assert Run.open("out").status == "completed"


def test_the_only_models_table_is_found_under_its_task_whatever_the_script_calls_it(scenes_set):
    trainer = Averaging(None)
    trainer.test = lambda cfg, model: {"mine": Trainer.test.__func__(Averaging, cfg, model)}
    with track():
        trainer.fit()
    assert Run.open("out").per_class("scenes") == Run.open("out").per_class("scenes", "mine/bbox")


def test_the_final_checkpoint_waits_for_the_evaluations_that_follow_a_plain_loop():
    with track():
        default_setup(config("out", "DATASETS.TEST", ("a", "b")), None)
        model = plain_loop()
        evaluate(model, 1, "a"), evaluate(model, 2, "b")
        (final,) = events(records.Checkpoint)
    assert (final.metrics["a/bbox/AP"], final.metrics["b/bbox/AP"]) == (1, 2)
    assert "MAX_ITER: 40" in final.config


def test_a_checkpoint_gets_the_finite_values_among_a_loops_sparse_series():
    def each_step(storage):
        if storage.iter % 20 == 19:
            storage.put_scalars(accuracy=storage.iter, eta_seconds=5, spread=float("nan"))

    with track() as run:
        plain_loop(each_step=each_step)
    (final,) = events(records.Checkpoint)
    assert final.metrics == {"accuracy": 39}
    assert run.metrics()["accuracy"] == [(19, 19), (39, 39)]


def test_checkpoints_that_are_never_evaluated_or_are_saved_after_training_are_offered():
    with track():
        model = plain_loop()
        DetectionCheckpointer(model, "out").save("model_best")
        DetectionCheckpointer(Net(), "out").save("stranger_best")
    offered = [(checkpoint.name, checkpoint.iteration) for checkpoint in events(records.Checkpoint)]
    assert sorted(offered) == [("model_best", 39), ("model_final", 39)]
    assert torch.load("out/model_best.pth")["model"]["bias"] == model.bias
