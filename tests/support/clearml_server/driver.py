"""Drives the ClearML backend directly, as the delivery loop would."""

import uuid
from collections import Counter

from d2_tracking.backends.base import Target
from d2_tracking.backends.clearml import ClearMLBackend
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.records import Checkpoint, Entry


class Driver:
    def __init__(self, tracker, directory):
        self.tracker = tracker
        self.refused = Counter()
        self.folder = RunFolder(directory)
        self._directory = directory

    def backend(self, **target):
        defaults = {"project": self.tracker.project, "name": "output", "tags": [], "key": uuid.uuid4().hex}
        return ClearMLBackend(Target("run", self._directory, refuse=self._refuse, **defaults | target))

    def open(self, **target):
        backend = self.backend(**target)
        backend.open()
        return backend

    def send(self, backend, *records, segment=1):
        backend.send([Entry(segment, offset, record) for offset, record in enumerate(records, 1)])

    def upload_checkpoint(self, backend, name, content, iteration=0, **facts):
        file = self._directory / f"{name}.pth"
        file.write_bytes(content)
        record = Checkpoint(iteration=iteration, name=name, path=file.name, fingerprint="", **facts)
        backend.upload(Entry(1, 1, record), file)

    def _refuse(self, why, count):
        self.refused[why] += count
