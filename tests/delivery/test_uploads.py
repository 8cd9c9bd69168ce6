"""Uploads that hang, or whose files change under them. The uploader runs on a thread of the test."""

import os
import shutil
import threading
from types import SimpleNamespace

import psutil
import pytest
from rich.console import Console

from d2_tracking import backends
from d2_tracking.backends.base import Backend, Busy, Unavailable
from d2_tracking.delivery import sync, transfer
from d2_tracking.delivery.supervisor import Supervisor, UploaderThread
from d2_tracking.delivery.upload_queue import count_pending
from d2_tracking.delivery.uploader import Assignment, ExitCode
from d2_tracking.journal import process
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.checkpoints import fingerprint
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.progress import Progress, progress_path
from d2_tracking.util import replace_file
from tests.support.waiting import wait_for

TRACKER = "mlflow"


class Store:
    """A tracker whose store for checkpoints hangs until it is `healthy`, and a run that goes to it."""

    def __init__(self, directory):
        self.healthy, self.over = threading.Event(), threading.Event()
        self.opened, self.tries, self.hanging, self.arrived, self.error = 0, [], [], {}, None
        self.folder = RunFolder.new(directory / "tracking")
        self.journal = Appender(self.folder, r.Start(trackers={TRACKER: {}}))
        self.weights = directory / "model_best.pth"

    def save(self, content):
        self.weights.write_bytes(content)
        path, mark = os.path.relpath(self.weights, self.folder.path), fingerprint(self.weights)
        self.journal.append(r.Checkpoint(iteration=1, name="model_best", path=path, fingerprint=mark))

    def draw(self, name):
        (self.folder.path / name).write_bytes(b"picture")
        self.journal.append(r.Image(iteration=1, name=name, path=name, width=1, height=1))

    def follow(self):
        return UploaderThread(
            Assignment(str(self.folder.path), TRACKER, process.identify(os.getpid()), 1, 100)
        )

    @property
    def progress(self):
        return Progress.load(self.folder, TRACKER)

    def backend(store):
        class Fake(Backend):
            def open(self):
                store.opened += 1
                self.target.id = self.target.url = "run"

            def send(self, entries):
                pass

            def set_status(self, status, reason):
                store.arrived["status"] = status

            def upload(self, entry, file):
                if isinstance(entry.record, r.Checkpoint):
                    store.tries.append(file.resolve())
                    if error := store.error:
                        raise error
                    if not store.healthy.is_set():
                        store.hanging.append(self.target.save.__self__.transfers["checkpoints"])
                        store.over.wait()
                        raise Unavailable("the test has ended")
                store.arrived[entry.record.name] = file.read_bytes()

        return Fake


@pytest.fixture
def store(tmp_path, monkeypatch):
    store = Store(tmp_path)
    monkeypatch.setattr(backends, "load", lambda name: store.backend())
    yield store
    store.over.set()


@pytest.fixture
def hours_pass(store, monkeypatch):
    """For an upload that hangs in the store."""

    def silence(upload):
        return 10_000 if upload in store.hanging else 0

    monkeypatch.setattr(transfer.FileTransfer, "silence", silence)
    monkeypatch.setattr("d2_tracking.delivery.delivery._FILES_HEAD_START", 0)


def finish(store, following):
    store.journal.close(r.End(status="completed"))
    assert wait_for(lambda: following.outcome() is not None and [following.outcome()]) == [ExitCode.DELIVERED]


def test_a_stuck_checkpoint_is_named_and_retried_and_holds_back_no_image(store, hours_pass, caplog):
    store.save(b"weights")
    store.draw("later.png")
    supervisor = Supervisor(store.folder, TRACKER, 1, 100, True, None)
    wait_for(lambda: supervisor.check() or (store.tries[1:] and "later.png" in store.arrived), "a second try")
    assert store.arrived == {"status": "running", "later.png": b"picture"}

    store.healthy.set()
    store.journal.close(r.End(status="completed"))
    wait_for(lambda: supervisor.check() or supervisor.finished, "the end")
    assert supervisor.has_delivered and store.arrived["model_best"] == b"weights"
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "the upload of model_best.pth is stuck" in warning


def test_sync_tries_a_stuck_upload_again_and_then_says_what_is_left(store, hours_pass, monkeypatch, capsys):
    class Uploader(UploaderThread):
        def __init__(self, assignment):
            super().__init__(assignment)
            self.assignment = assignment

    monkeypatch.setattr(sync, "UploaderProcess", Uploader)
    store.save(b"weights")
    store.draw("later.png")
    store.journal.close(r.End(status="completed"))
    assert not sync.sync([store.folder], [], False, Console(soft_wrap=True))
    assert "the upload of model_best.pth is stuck" in capsys.readouterr().out
    assert len(store.tries) == 2 and store.arrived == {"later.png": b"picture", "status": "completed"}


def test_each_connection_ends_the_run_again_while_an_upload_hangs(store, monkeypatch):
    monkeypatch.setattr("d2_tracking.delivery.delivery._FILES_HEAD_START", 0)
    store.save(b"weights")
    store.journal.close(r.End(status="completed"))
    for _ in range(2):
        following = store.follow()
        assert wait_for(lambda: store.arrived.pop("status", None), "the status") == "completed"
        wait_for(lambda: store.progress.status, "the saved status")
        following.end()
        wait_for(following.outcome, "the uploader's end")


def test_a_checkpoint_is_not_copied_and_one_that_is_rewritten_goes_out_anew(store):
    leftover = progress_path(store.folder, TRACKER).parent / "outgoing/model_final.pth"
    leftover.parent.mkdir(parents=True)
    leftover.write_bytes(b"first weights")
    store.save(b"first weights")
    following = store.follow()
    wait_for(lambda: store.tries, "the upload")
    assert store.tries == [store.weights] and not list(store.folder.path.rglob("*.pth"))

    store.save(b"second")
    assert wait_for(following.outcome) == ExitCode.UPLOAD_OUTDATED
    store.healthy.set()
    finish(store, store.follow())
    assert store.arrived["model_best"] == b"second"
    assert store.progress.refused == {"checkpoint replaced by a later save before its upload": 1}


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_sdk_that_opens_a_checkpoint_twice_reads_the_same_save(store, monkeypatch, change):
    reads, paths = [], []

    def upload(self, entry, file):
        paths.append(file)
        reads.append(file.read_bytes())
        if change == "replaced":
            replace_file(store.weights, "another run's weights")
        else:
            store.weights.unlink()
        reads.append(file.read_bytes())

    monkeypatch.setattr(backends, "load", lambda name: type("Twice", (store.backend(),), {"upload": upload}))
    store.save(b"weights")
    finish(store, store.follow())

    assert reads == [b"weights", b"weights"]
    assert not store.progress.refused
    (path,) = paths
    assert path.name == "model_best.pth"
    assert not path.parent.exists()
    assert str(store.weights) not in [file.path for file in psutil.Process().open_files()]


def test_an_upload_of_a_held_checkpoint_says_how_far_it_has_come(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_LOOK_SECONDS", -1)
    (file := tmp_path / "model.pth").write_bytes(b"1234")
    upload = transfer.FileTransfer(file, file.name)
    with transfer.current_save(file) as save, save.open("rb", buffering=0) as reading:
        reading.read(1)
        upload.silence()
    assert upload.describe() == "model.pth, 25 %"


@pytest.mark.parametrize(("free", "must_end"), [(10**9, False), (10, True)])
def test_a_pruned_checkpoint_is_let_go_when_its_room_is_needed(tmp_path, monkeypatch, free, must_end):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    (file := tmp_path / "model_0000099.pth").write_bytes(b"weights")
    upload = transfer.FileTransfer(file, file.name)
    assert not upload.must_end()
    file.unlink()
    assert upload.must_end() == must_end


def test_an_upload_that_reads_on_is_slow_and_not_stuck(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: seconds)
    monkeypatch.setattr(transfer, "time", clock)
    (file := tmp_path / "model.pth").write_bytes(b"weights")
    seconds = 0
    upload = transfer.FileTransfer(file, file.name)
    with file.open("rb", buffering=0) as reading:
        for seconds in (100, 200):  # noqa: B007
            reading.read(1)
            assert upload.silence() <= 0
        seconds = 300
        assert upload.silence() == pytest.approx(100)


def test_a_failed_upload_is_named_and_its_reason_keeps_its_end(store):
    store.error = Unavailable("long " * 400 + "access denied")
    store.save(b"weights")
    store.healthy.set()
    problems, following = [], store.follow()
    wait_for(lambda: problems.extend(store.progress.problems.values()) or problems, "the problem")
    assert problems[0].startswith("the upload of model_best.pth failed: long")
    assert problems[0].endswith("access denied") and len(problems[0]) <= 1000
    store.error = None
    finish(store, following)


def test_an_outage_of_the_whole_server_is_not_also_blamed_on_the_upload_that_met_it(store, monkeypatch):
    """Its problem would outlast the outage, and be taken for a new one."""
    is_down = threading.Event()

    def answer(self, *arguments):
        if is_down.is_set():
            raise Unavailable("the server is down")

    outage = type("Outage", (store.backend(),), {"open": answer, "send": answer})
    monkeypatch.setattr(backends, "load", lambda name: outage)
    store.error = Unavailable("the server is down")
    store.save(b"weights")
    following = store.follow()
    wait_for(lambda: "checkpoints" in store.progress.problems, "the upload to fail")
    is_down.set()
    store.journal.append(r.Scalars(iteration=1, values={"a": 1}))
    wait_for(lambda: list(store.progress.problems) == ["points"], "one problem")

    store.error = None
    store.healthy.set()
    is_down.clear()
    wait_for(lambda: not store.progress.problems, "the recovery")
    finish(store, following)
    assert store.arrived["model_best"] == b"weights"


def test_a_server_that_asks_for_a_pause_is_not_connected_to_again(store, monkeypatch):
    fake, errors = store.backend(), [Busy("too many requests", 0.1)]

    def send(self, entries):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(backends, "load", lambda name: type("Limited", (fake,), {"send": send}))
    finish(store, store.follow())
    assert not errors and store.opened == 1


def test_checkpoints_go_on_from_where_a_release_with_one_queue_of_files_stopped(store):
    store.save(b"delivered")
    size = store.folder.segments()[0].size()
    path = progress_path(store.folder, TRACKER)
    path.parent.mkdir(parents=True)
    cursors = f'{{"points": {{"1": {size}}}, "files": {{"1": {size}}}}}'
    path.write_text(f'{{"key": "k", "status": "1:running", "cursors": {cursors}}}')
    assert count_pending(store.folder, TRACKER, store.progress) == 0
    store.save(b"pending")
    store.healthy.set()
    finish(store, store.follow())
    assert len(store.tries) == 1 and not store.progress.refused
