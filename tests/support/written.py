"""Runs that are written straight into a journal, with no training."""

import os
from pathlib import Path

from d2_tracking.analysis import matches
from d2_tracking.cli import main
from d2_tracking.journal import process, segment
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.records import Config, End, Scalars, Start


class Written:
    """A run in `directory`. It counts as running until `end`, since this process is its owner."""

    def __init__(self, directory, name=None, test_sets=("val",), config=None, tags=(), **start):
        self.directory = Path(directory)
        self.folder = RunFolder.new(self.directory / "tracking")
        self.folder.create()
        self.folder.note_test_sets(list(test_sets))
        self._trackers = {"tensorboard": {"name": name} if name else {}}
        if tags:
            self._trackers["tensorboard"]["tags"] = list(tags)
        self.begin(**start)
        if config:
            self.add(Config(text="", parameters={"OUTPUT_DIR": str(directory), **config}))

    def begin(self, **start):
        self.path = self.folder.path / f"{len(self.folder.segment_paths()) + 1:06d}.jsonl"
        owner = process.identify(os.getpid())
        return self.add(
            Start(trackers=self._trackers, output_dir=str(self.directory), process=owner, **start)
        )

    def add(self, *records):
        with self.path.open("ab") as file:
            file.writelines(map(segment.encode_line, records))
        return self

    def put(self, name, points):
        return self.add(*(Scalars(iteration=at, values={name: value}) for at, value in points.items()))

    def end(self, status="completed", reason=""):
        return self.add(End(status=status, reason=reason))


def command(capsys, *arguments, code=0):
    """Runs `d2-tracking` in this process, and returns what it printed."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == code
    return capsys.readouterr()


def kept_matches(folder, dataset, task, at="last"):
    """The matches of a run's latest or best evaluation, or None if it has kept none."""
    kept = matches.find(folder, dataset, task, at)
    return matches.read(kept.path) if kept else None
