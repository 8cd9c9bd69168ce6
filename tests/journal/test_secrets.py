"""No secret is in anything that we write, and no copy of ours is more open than its source."""

import dataclasses
import os
import re
import stat
import string
import tempfile
from contextlib import suppress
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from detectron2.engine import default_setup
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.events import get_event_storage
from hypothesis import given, settings
from hypothesis import strategies as st

from d2_tracking import Run, put_figure, put_file, put_table, put_text, track
from d2_tracking.journal import records as r
from d2_tracking.journal import segment
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.redaction import Redactor, redactor
from d2_tracking.util import is_public, replace_file
from tests.features.reports import scenes
from tests.support import detector, scripts
from tests.support.in_process import new_process

CARRIERS = [
    "https://me:{}@host/a.png",
    "s3://bucket/a.png?X-Amz-Signature={}",
    "store://bucket/a.png?x=1&X-Amz-Security-Token=AbCd/{}",
    "https://hooks.slack.com/services/T0AAAAAAA/B0BBBBBBB/{}",
    "https://discord.com/api/webhooks/1234/{}",
    "https://api.telegram.org/bot1234:{}/sendMessage",
    "login(key='{}')",
    "password: {}",
    "ghp_{}",
    'a\t{}"b',  # This one shows only by being in the environment.
]
secrets = st.randoms(use_true_random=True).map(
    lambda random: "Zq7" + "".join(random.choices(string.ascii_letters + string.digits, k=37))
)


def plant(secret, carrier, monkeypatch):
    redactor.__init__()
    monkeypatch.delenv("STORE_TOKEN", raising=False)
    if carrier == CARRIERS[-1]:
        monkeypatch.setenv("STORE_TOKEN", secret)
    return carrier.format(secret)


def leaks(secret, directory, but=()):
    """The files whose name or content has any twelve letters of the secret."""
    pieces = re.compile("|".join(secret[at : at + 12] for at in range(len(secret) - 11)).encode())
    files = [path for path in Path(directory).rglob("*") if path.is_file() and path.name not in but]
    assert files
    return [path for path in files if pieces.search(os.fsencode(path) + path.read_bytes())]


def every_record(text):
    box = r.Box(xyxy=[0, 0, 1, 1], class_id=0, label=text, score=None)
    curve = r.Curve(label=text, positives=1, thresholds=[0.5], tp=[1], fp=[0])
    numbers = {"minimum": 0, "maximum": 1, "sum": 1, "sum_squares": 1, "edges": [1], "counts": [1]}
    named = {"iteration": 0, "name": text}
    return [
        r.Start(output_dir=text),
        r.Origin(command=[text], cwd=text, script=text, branch=text, environment={text: text}),
        r.Config(text=text, parameters={text: [{"path": text}]}),
        r.Loaded(url=text),
        r.Log(iteration=0, text=text),
        r.Summary(values={text: 1}),
        r.Dropped(counts={text: 1}),
        r.Scalars(iteration=0, values={text: 1}),
        r.Dataset(**named, split="train", images=1, objects=1, classes=[text], digest=""),
        r.Evaluated(iteration=0, weights=""),
        r.Histogram(**named, **numbers),
        r.Table(**named, columns=[text, "b"], rows=[[1, text]]),
        r.PrecisionRecall(**named, curves=[curve]),
        r.Confusion(**named, labels=[text], counts=[[1]]),
        r.Text(**named, text=text),
        r.Image(**named, path="a", width=1, height=1, overlay=r.Overlay(path="b", layers={text: [box]})),
        r.Checkpoint(**named, path="a", fingerprint="", config=text, classes=[text], metrics={text: 1}),
        r.Artifact(**named, path="a", size=1, sha256=""),
        r.End(status="failed", reason=text),
    ]


@given(secret=secrets, carrier=st.sampled_from(CARRIERS))
@settings(max_examples=40)
def test_no_kind_of_record_takes_a_secret_into_the_journal(secret, carrier, monkeypatch):
    start, *others = planted = every_record(plant(secret, carrier, monkeypatch))
    assert {record.kind for record in planted} == set(segment._TYPES)
    with tempfile.TemporaryDirectory() as journal:
        appender = Appender(RunFolder.new(Path(journal)), start)
        appender.append(*others)
        appender.close(None)
        assert not leaks(secret, journal)
        written = list(appender.folder.segments()[0].records())
    assert list(map(type, written)) == list(map(type, planted))


def test_a_record_without_a_secret_is_written_as_it_is():
    for record in every_record("bbox/AP-key ring, token: cat"):
        assert dataclasses.asdict(redactor.record(record)) == dataclasses.asdict(record)


@pytest.mark.parametrize("carrier", CARRIERS)
@given(secret=secrets, padding=st.integers(60, 520))
@settings(max_examples=2)
def test_a_job_that_has_a_secret_everywhere_writes_it_nowhere(
    in_process, monkeypatch, caplog, secret, carrier, padding
):
    """The padding puts the secret where texts are cut. The script's own files and traceback are not ours."""
    new_process()
    caplog.clear()
    os.chdir(tempfile.mkdtemp(dir=in_process))
    text, drawn = plant(secret, carrier, monkeypatch), []
    padded = f"{'x' * padding} {text} {'y' * (padding % 120)}"
    monkeypatch.setattr("sys.argv", ["train.py", "--source", text])
    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", lambda _, at, text, *more: drawn.append(text))

    def add(sample):
        get_event_storage().put_scalar(text, 1)
        get_event_storage().put_image(text, torch.zeros(3, 2, 2))
        get_event_storage().put_histogram(text, torch.ones(2))
        put_table(text, [{text: text, "nested": {"a": [text]}, "password": secret}])
        put_text(padded, padded)
        put_figure(text, PIL.Image.new("RGB", (2, 2)))
        put_file(padded, f"missing/{text}")
        (file := in_process / re.sub(r".*/", "", text)).write_text("harmless")
        put_file("file", file)

    def fail(sample):
        sample["file_name"] = padded if padding % 2 else text
        detector.wrong_class(sample)
        sample["instances"].gt_classes[0] = -9

    with suppress(OSError), track():
        default_setup(scripts.config("out", "MODEL.WEIGHTS", text), None)
        try:
            detector.trainer(detector.batches({2: add, 25: fail}))
        except IndexError:
            detector.trainer(detector.batches({1: detector.raising(OSError(padded))}))
    assert [len(run.findings) for run in scripts.runs()] == [1, 1] and drawn
    assert Path("out/failing_batch_rank0.pkl").exists()
    ours = [record.getMessage() for record in caplog.records if record.name == "detectron2.tracking"]
    Path("out/said.txt").write_text("\n".join([*ours, *drawn]))
    assert not leaks(secret, "out", but=["config.yaml", "metrics.json"])


def test_an_evaluations_report_hides_the_signed_urls_of_its_images(in_process, scenes_set, monkeypatch):
    secret, drawn = "Zq7" + "Sig0123456789abcdef" * 2, []
    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", lambda _, at, text, *more: drawn.append(text))
    evaluator = COCOEvaluator("scenes", ["bbox"])
    for image in evaluator._coco_api.imgs.values():
        image["file_name"] = f"store://bucket/{image['file_name']}?sig=a/{secret}"
    with track() as run:
        unlabelled = scenes.Model(answer=lambda record: [(110, 70, 9, 0, 0.99)])
        scenes.evaluate(evaluator, unlabelled)
    assert "store://bucket/" in str(run.table("scenes/bbox/suspect labels"))
    assert not leaks(secret, "output") and secret not in str(drawn)


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        ("--api-keys first-key second-key --resume", "--api-keys <redacted> <redacted> --resume"),
        ("--token abcdef12 SOLVER.BASE_LR 0.1 SEED 3", "--token <redacted> SOLVER.BASE_LR 0.1 SEED 3"),
        ("--token abcdef12 train.max_iter=9", "--token <redacted> train.max_iter=9"),
        ("--key 0123456789abcdef0123456789 --key teacher", "--key <redacted> --key teacher"),
    ],
)
def test_every_value_of_a_secret_flag_is_hidden_and_the_overrides_after_it_stay(given, recorded):
    assert " ".join(Redactor().arguments(given.split())) == recorded


@pytest.mark.parametrize(
    "code",
    [
        "sorted(rows, key='iteration_number')",
        "cfg.MODEL.CHECKPOINT_KEY = 'model_ema_teacher_v2_resnet50'",
        "# See https://docs.example.com/webhooks/getting-started",
    ],
)
def test_a_key_or_a_webhook_that_is_no_secret_leaves_the_code_recorded(code):
    assert not Redactor().finds_secret_in(code)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("own", [0o600, 0o640, 0o664])
def test_a_checkpoint_that_is_saved_again_keeps_its_mode(in_process, usual_umask, own):
    Path("out").mkdir()
    Path("out/model_final.pth").touch()
    os.chmod("out/model_final.pth", own)
    drafts = []

    class Spy:
        def __reduce__(self):
            drafts.extend(map(mode, Path("out").glob(".draft-*")))
            return int, ()

    with track():
        trainer = scripts.Trainer(scripts.config())
        trainer.fit()
        trainer.checkpointer.save("model_final", spy=Spy())
    assert mode("out/model_final.pth") == own and len(drafts) == 1 and not drafts[0] & ~own & 0o044


def test_a_new_file_follows_the_umask(tmp_path, usual_umask):
    replace_file(tmp_path / "new", "")
    assert mode(tmp_path / "new") == 0o644


@pytest.mark.parametrize("can_link", [True, False])
def test_the_copy_of_a_file_in_a_private_folder_is_private(in_process, usual_umask, monkeypatch, can_link):
    Path("home").mkdir(0o700)
    Path("home/patients.csv").write_text("x")
    if not can_link:
        monkeypatch.setattr(os, "link", lambda *paths: os.stat("another disk"))
    with track():
        put_file("patients", "home/patients.csv")
        put_file("public", "/etc/os-release")
        scripts.plain_loop()
    assert {file.name: mode(file) for file in Path("out").glob("tracking/*/files/*/*")} == {
        "patients.csv": 0o600,
        "os-release": 0o644,
    }
    assert Run.open("out").status == "completed" and not is_public(Path("home/patients.csv"))
