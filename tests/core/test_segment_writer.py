"""The queue that keeps slow work off the training thread."""

import threading

from d2_tracking.core import segment_writer
from d2_tracking.core.segment_writer import WorkQueue


def test_a_caller_does_not_work_on_the_queue_because_its_thread_has_finished(monkeypatch):
    """It could then meet the thread of another caller's work, and both would make the same call."""
    caller = threading.current_thread()
    workers = []
    queue = WorkQueue("test")

    class Descheduled(threading.Condition):
        """Holds the caller up after it has queued its work, until the queue's thread has ended."""

        def __exit__(self, *error):
            thread = queue._thread
            super().__exit__(*error)
            if thread and threading.current_thread() is caller:
                thread.join()

    def run(run=queue._run):
        workers.append(threading.current_thread())
        run()

    monkeypatch.setattr(queue, "_changed", Descheduled())
    monkeypatch.setattr(queue, "_run", run)
    queue.submit("do nothing", lambda: None)
    assert len(workers) == 1 and caller not in workers


def test_the_caller_does_the_work_if_no_thread_can_be_started(monkeypatch):
    monkeypatch.setattr(segment_writer, "_start_thread", lambda name, target: None)
    workers = []
    WorkQueue("test").submit("note the thread", lambda: workers.append(threading.current_thread()))
    assert workers == [threading.current_thread()]
