"""What counts as a server's silence, by a clock that only the test moves."""

import os
import sys
import threading
from types import ModuleType

from d2_tracking import backends
from d2_tracking.backends.base import Backend
from d2_tracking.delivery.uploader import Assignment, Uploader
from d2_tracking.journal import process
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.records import Start
from tests.support.waiting import wait_for


def test_an_sdk_that_is_slow_to_import_is_not_taken_for_a_silent_server(tmp_path, monkeypatch):
    opening, over = threading.Event(), threading.Event()

    class Opening(Backend):
        send = set_status = upload = None

        def open(self):
            opening.set()
            over.wait()
            self.target.id = self.target.url = "run"

    monkeypatch.setattr(backends, "load", lambda name: Opening)
    Appender(folder := RunFolder.new(tmp_path / "tracking"), Start(trackers={"mlflow": {}}))
    uploader = Uploader(Assignment(str(folder.path), "mlflow", process.identify(os.getpid()), 1, 100))
    wait_for(lambda: uploader._check() or opening.is_set(), "the uploader to begin")
    delivery, began = uploader._delivery, uploader._workers[0].busy_since
    try:
        for seconds in range(10, 70, 10):
            monkeypatch.setitem(sys.modules, f"sdk_part_{seconds}", ModuleType("part"))
            assert uploader._check_workers(delivery, began + seconds) is None
        assert not delivery.progress.problems
        for seconds in (80, 100):
            uploader._check_workers(delivery, began + seconds)
        assert delivery.progress.problems["points"].startswith("no answer for 15 s")
    finally:
        over.set()
        uploader._let_go(3)
