import PIL.Image
import pytest
import torch

from d2_tracking import Run, track
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder, Save
from d2_tracking.journal.records import End, Origin, Scalars, Start
from tests.support import scored, scripts
from tests.support.in_process import new_process
from tests.support.written import Written


@pytest.fixture
def failed(tmp_path):
    appender = Appender(RunFolder.new(tmp_path / "tracking"), Start(trackers={"tensorboard": {}}))
    for at in (19, 39):
        appender.append(Scalars(iteration=at, values={"loss <b>a|b</b>": 1 / at, "bbox/AP": at, "lr": 0.1}))
    appender.close(End(status="failed", reason="[red]<b>a|b</b> :smile:"))
    return tmp_path


def test_the_status_table_keeps_text_as_text(failed, start):
    table = start.cli("status", failed).stdout
    assert "[red]<b>a|b</b> :smile:" in table
    assert table.splitlines()[2].split() == [
        Run.open(failed).id,
        "failed",
        "39",
        "0",
        "tensorboard",
        "5",
        "0",
    ]


def test_what_is_missing_is_named(failed, tmp_path_factory, start):
    foreign = tmp_path_factory.mktemp("foreign")
    for directory, message in ((failed / "nowhere", "does not exist"), (foreign, "holds no d2_tracking run")):
        with pytest.raises(FileNotFoundError, match=message):
            Run.open(directory)
        assert message in start.cli("status", directory, code=2).stderr
    assert Run.open(failed).id in start.cli("sync", failed, "--run", "x", code=2).stderr
    assert "clearml" in start.cli("sync", failed, "--to", "comet", code=2).stderr
    with pytest.raises(KeyError, match="TrackingEvaluator"):
        Run.open(failed).per_class("cells_val")


def test_reading_and_syncing_need_no_torch(failed, start, tmp_path_factory):
    absent = tmp_path_factory.mktemp("absent")
    for name in ("torch", "detectron2", "fvcore"):
        (absent / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module {name}', name='{name}')")
    env = {"PYTHONPATH": absent}
    start.cli("sync", failed, env=env)
    assert '"pending": 0' in start.cli("status", failed, "--json", env=env).stdout
    assert "failed" in start.cli("show", failed, env=env).stdout
    start.cli("show", failed, "--html", failed / "page.html", env=env)
    assert "bbox/AP" in start.cli("compare", failed, failed, env=env).stdout
    code = f"import d2_tracking as d; print(d.Run.open('{failed}').status); d.compare; d.ClearMLWriter"
    job = start.script("-c", code, env=env).wait(1)
    assert job.stdout == "failed\n"
    assert "conda install -c conda-forge detectron2" in job.stderr


def test_a_part_of_an_id_will_do_if_only_one_run_has_it(tmp_path):
    one, other = Written(tmp_path).folder.id, Written(tmp_path).folder.id
    assert Run.open(tmp_path, one[-8:]).id == one
    with pytest.raises(FileNotFoundError, match=f"several runs with '-' in their ids.*{one}, {other}"):
        Run.open(tmp_path, "-")


@pytest.mark.parametrize(
    "given, command",
    [
        ({"wrapper": ["-m", "d2_tracking", "run"]}, "python -m d2_tracking run train.py 'a b'"),
        ({"launcher": ["-m", "torch.distributed.run"]}, "python -m torch.distributed.run train.py 'a b'"),
        ({"module": "tools.train"}, "python -m tools.train 'a b'"),
        ({"script": ""}, ""),
    ],
)
def test_the_origin_is_that_of_the_latest_training(tmp_path, given, command):
    code = {"repository": "https://git.example/cells", "commit": "abc", "diff": "+1"}
    run = Written(tmp_path).add(Origin(command=["first.py"], script="/first.py")).end("stopped")
    run.begin().add(Origin(command=["train.py", "a b"], **{"script": "/train.py", **code, **given})).end()
    run.begin(role="evaluation").add(Origin(command=["test.py"], script="/test.py"))
    assert Run.open(tmp_path).origin == {"command": command, **code}


def test_images_have_their_files(in_process):
    with track(journal_dir="out") as run:
        assert (run.images(), run.origin) == ([], {})
        picture = torch.full((3, 2, 4), 7, dtype=torch.uint8)
        scripts.plain_loop(stop=2, each_step=lambda storage: storage.put_image("mine", picture))
    own = [image for image in run.images() if image["name"] == "mine"]
    assert [image["iteration"] for image in own] == [0, 1]
    assert PIL.Image.open(own[0]["path"]).getcolors() == [(8, (7, 7, 7))]


def test_name_config_and_summary(in_process):
    with track() as run:
        assert (run.name, run.config, run.summary, run.checkpoints) == (None, {}, {}, [])
        scored.Trainer([10, 30, 20], "SOLVER.BASE_LR", 0.125).train()
    assert (run.name, run.config["SOLVER.BASE_LR"]) == ("out", 0.125)
    expected = {"bbox/AP": 20, "bbox/AP_last": 20, "bbox/AP_best": 30, "bbox/AP_best_iteration": 19}
    assert run.summary.items() >= (expected | {"total_loss": run.metrics()["total_loss"][-1][1]}).items()
    assert run.summary["parameters"] > 0


@pytest.mark.parametrize("policy", ["none", "all"])
def test_checkpoints_are_those_that_still_exist_with_their_own_results(in_process, policy):
    with track(checkpoints=policy) as first:
        scored.Trainer([10, 30, 20, 25]).train()
    (in_process / "out/model_0000029.pth").unlink()
    assert [(each["name"], each["iteration"], each["metrics"]["bbox/AP"]) for each in first.checkpoints] == [
        ("model_0000009", 9, 10),
        ("model_0000019", 19, 30),
        ("model_0000039", 39, 25),
        ("model_final", 39, 25),
    ]
    new_process()
    with track():  # It overwrites the first and the final checkpoint.
        scored.Trainer([5], "SOLVER.BASE_LR", 0.5).train()
    moved = (in_process / "out").rename("moved").resolve()
    paths = [each["path"] for each in Run.find(moved)[0].checkpoints]
    assert paths == [str(moved / "model_0000019.pth"), str(moved / "model_0000039.pth")]


def test_a_checkpoint_in_a_subfolder_is_found_and_an_abandoned_one_has_no_results(tmp_path):
    run = Written(tmp_path).put("bbox/AP", {19: 5.0})
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/best.pth").touch()
    run.folder.note_saved(Save("weights%best.pth", iteration=19))
    (found,) = Run.open(tmp_path).checkpoints
    assert (found["path"], found["metrics"]) == (str(tmp_path / "weights/best.pth"), {"bbox/AP": 5})
    run.end("stopped").begin(iteration=10, rewind=10).put("bbox/AP", {19: 7.0})
    assert Run.open(tmp_path).checkpoints[0]["metrics"] == {}
