"""Each tracker takes all that the reports hold."""

import pytest
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.events import EventStorage

from d2_tracking import Run, track
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.progress import Progress
from tests.features.reports import scenes, streets
from tests.features.reports.test_segmentation import both, make_evaluators_work
from tests.support.checks import assert_points, find, only_run


@pytest.mark.slow
def test_errors_suspects_and_segmentations_arrive(start, tracker, tmp_path):
    name, project = tracker.name, tracker.project

    def job(gate):
        make_evaluators_work(pytest.MonkeyPatch())
        scenes.register(scenes.generate(tmp_path / "scenes"))
        streets.register(streets.generate(tmp_path / "streets"))
        with track(to=[name], project=project, journal_dir="out/tracking"), EventStorage(5) as storage:
            # The first has no suspects, so its table is empty.
            scenes.evaluate(COCOEvaluator("scenes", ("bbox",)), scenes.Model(answer=lambda record: []))
            storage.iter = 9
            scenes.evaluate(COCOEvaluator("scenes", ("bbox",)))
            scenes.evaluate(list(both()), streets.model, "streets")

    start.function(job, tracker.env).wait()
    run, series = only_run(tracker), "scenes/bbox/errors/count/missed"
    assert_points(find(tracker.scalars(run), series), Run.open(tmp_path / "out").metrics()[series])
    for picture in (
        "scenes/suspect labels/1",
        "streets/sem_seg/predictions/1",
        "panoptic_seg/worst images/1",
    ):
        expected = "PNG" if name == "mlflow" else "JPEG"  # MLflow's image charts show no JPEG.
        assert [(at, image.format) for at, image in find(tracker.images(run), picture)] == [(9, expected)]
    assert all(word in tracker.everything(run) for word in (b"probably another class", b"Dice", b"SQ (%)"))
    assert all("NaN" in why for why in Progress.load(find_runs(tmp_path / "out")[0], name).refused)
