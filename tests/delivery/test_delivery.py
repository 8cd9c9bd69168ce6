"""Whatever happens between a write and a tracker, the tracker ends with exactly the expected points."""

import os
import shutil

from hypothesis import given, settings
from hypothesis import strategies as st

from d2_tracking import Run
from d2_tracking.backends.base import Refused
from d2_tracking.delivery.delivery import Delivery
from d2_tracking.delivery.lease import Lease
from d2_tracking.delivery.upload_queue import UploadQueue, count_pending
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.progress import Progress, progress_path
from d2_tracking.journal.records import End, Scalars, Start
from tests.support.trackers.tensorboard import TensorBoardUnderTest

ACTIONS = st.one_of(
    st.tuples(st.just("put"), st.sampled_from("abc"), st.integers(0, 99)),
    st.tuples(st.just("write")),
    st.tuples(st.just("deliver")),
    st.tuples(st.just("crash in a write and resume"), st.floats(0, 1), st.floats(0, 1)),
    st.tuples(st.just("crash in a delivery"), st.floats(0, 1)),
    st.tuples(st.just("lose the confirmation")),
)


class World:
    """A training process and an uploader, beside a plain model of what should arrive."""

    def __init__(self, directory):
        self.folder = RunFolder.new(directory / "tracking")
        self.expected = {}
        self.begin(0, None)
        self.delivery = Delivery(self.folder, "tensorboard")

    def begin(self, iteration, rewind):
        self.iteration, self.unwritten = iteration, {}
        self.appender = Appender(
            self.folder, Start(iteration=iteration, rewind=rewind, trackers={"tensorboard": {}})
        )

    def put(self, name, value):
        self.unwritten[name, self.iteration] = value
        self.iteration += 1

    def write(self):
        points = self.unwritten.items()
        self.appender.append(*(Scalars(iteration=at, values={name: value}) for (name, at), value in points))
        self.expected |= self.unwritten
        self.unwritten = {}

    def deliver(self):
        while self.delivery.step_points() or any(map(self.delivery.step_files, self.delivery.files)):
            pass

    def crash_in_a_write_and_resume(self, cut, back):
        before, lost = self.appender.path.stat().st_size, list(self.unwritten)
        self.write()
        self.appender.close(None)
        content = self.appender.path.read_bytes()
        content = content[: before + int(cut * (len(content) - before))]
        self.appender.path.write_bytes(content)
        for key in lost[content[before:].count(b"\n") :]:
            del self.expected[key]
        resume = int(back * self.iteration)
        self.expected = {key: value for key, value in self.expected.items() if key[1] < resume}
        self.begin(resume, resume)

    def lose_the_confirmation(self, cut=1):
        """The tracker takes a batch, or its first bytes, and the uploader dies before it saves its cursor."""
        self.delivery.step_points()
        cursors = Progress.load(self.folder, "tensorboard").cursors
        file = max(self.folder.path.glob("tensorboard/events*"))
        size = file.stat().st_size
        self.write()
        self.delivery.step_points()
        if file.stat().st_size:
            file.write_bytes(file.read_bytes()[: size + int(cut * (file.stat().st_size - size))])
        progress = Progress.load(self.folder, "tensorboard")
        progress.cursors = cursors
        progress.save(self.folder, "tensorboard")
        self.delivery = Delivery(self.folder, "tensorboard")

    crash_in_a_delivery = lose_the_confirmation


@settings(max_examples=60)
@given(st.lists(ACTIONS, min_size=10, max_size=50))
def test_any_history_leaves_exactly_the_expected_points(tmp_path_factory, actions):
    directory = tmp_path_factory.mktemp("world")
    world = World(directory)
    for action, *arguments in actions:
        getattr(world, action.replace(" ", "_"))(*arguments)
    world.appender.close(End(status="completed"))
    world.deliver()

    expected = {}
    for (name, iteration), value in sorted(world.expected.items()):
        expected.setdefault(name, []).append((iteration, value))
    assert Run.open(directory).metrics() == expected
    assert TensorBoardUnderTest(directory).scalars(world.folder.id) == expected
    assert count_pending(world.folder, "tensorboard", Progress.load(world.folder, "tensorboard")) == 0


def journal(directory, count=8):
    folder = RunFolder.new(directory / "tracking")
    appender = Appender(folder, Start(trackers={"tensorboard": {}}))
    appender.append(
        *(Scalars(iteration=at, values={"good": at, "bad" if at == 5 else "fine": 0}) for at in range(count))
    )
    appender.close(End(status="completed"))
    return folder


def test_a_refused_point_is_set_aside_and_the_rest_of_its_batch_arrives(tmp_path):
    arrived, refused, cursor = [], [], {}

    def deliver(entries):
        points = [(name, e.record.iteration) for e in entries for name in getattr(e.record, "values", ())]
        if ("bad", 5) in points:
            raise Refused("a bad name")
        arrived.extend(points)

    folder = journal(tmp_path)
    queue = UploadQueue("points", folder, cursor, deliver, lambda *why: refused.append(why), 1000)
    assert queue.send() and queue.confirm() and not queue.send()
    assert refused == [("a bad name", 1)]
    assert len(arrived) == len(set(arrived)) == 15
    assert cursor == {"1": folder.segments()[0].size()}


def test_the_cursor_waits_for_the_receipt(tmp_path):
    confirmed, cursor = [], {}
    queue = UploadQueue(
        "points", journal(tmp_path), cursor, lambda entries: lambda: bool(confirmed), None, 1000
    )
    assert queue.send() and not queue.confirm() and not cursor
    confirmed.append(True)
    assert queue.confirm() and cursor


def test_one_deliverer_at_a_time_and_a_stale_one_is_replaced(tmp_path):

    folder = journal(tmp_path)
    first, second = Lease(folder, "tensorboard"), Lease(folder, "tensorboard")
    assert first.acquire() and not second.acquire()
    os.utime(next(progress_path(folder, "tensorboard").parent.glob("*.lease")), (1, 1))
    assert second.acquire() and not first.renew()
    second.release()
    assert first.acquire()


def test_a_journal_moved_to_another_machine_is_delivered_from_there(tmp_path, start):
    folder = journal(tmp_path / "cluster")
    shutil.move(tmp_path / "cluster", tmp_path / "laptop")
    start.cli("sync", "laptop")
    assert len(TensorBoardUnderTest(tmp_path / "laptop").scalars(folder.id)["good"]) == 8
