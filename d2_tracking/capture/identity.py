"""Which run a training or an evaluation belongs to."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..delivery.boundary import warn_once
from ..journal.folder import DEFAULT_JOURNAL, NewerFormatError, RunFolder, point_to, runs_in
from ..journal.progress import Progress
from ..journal.records import TrackerSettings


@dataclass(frozen=True)
class Place:
    """An output directory, and where its journal is."""

    output_dir: str
    journal_dir: str | None

    def __post_init__(self) -> None:
        if self.journal_dir is None and "://" in self.output_dir:
            raise ValueError(
                f"The output directory {self.output_dir} is remote, and the journal needs a local one. "
                "Give journal_dir, or set D2_TRACKING_JOURNAL_DIR."
            )

    @property
    def journal(self) -> Path:
        return Path(self.journal_dir or Path(self.output_dir, DEFAULT_JOURNAL))

    def new_run(self) -> RunFolder:
        if self.journal_dir and "://" not in self.output_dir:
            with suppress(OSError):
                point_to(self.journal, Path(self.output_dir))
        return RunFolder.new(self.journal)

    def last_checkpoint(self) -> Path | None:
        with suppress(OSError, ValueError):
            return Path(self.output_dir, Path(self.output_dir, "last_checkpoint").read_text().strip())
        return None

    def holds(self, checkpoint: Path) -> bool:
        """Also in a subfolder, unless that is another job's output directory."""
        folder, own = checkpoint.parent.resolve(), Path(self.output_dir)
        # A subfolder may be a link to a scratch disk.
        above = (parent.resolve() for parent in Path(os.path.abspath(checkpoint)).parents)
        is_inside = folder.is_relative_to(own) or own in above
        return is_inside and (folder == own or not (folder / DEFAULT_JOURNAL).is_dir())

    def saved_at(self, checkpoint: Path) -> int:
        """The iteration at which a run saved it, which the file itself need not say."""
        run = self.run_of(checkpoint)
        return run.saved(checkpoint.name)[1] if run else 0

    def run_of(self, checkpoint: Path | None) -> RunFolder | None:
        """The run that last saved this file, or else the latest."""
        runs = []
        with suppress(OSError):
            runs = runs_in(self.journal, self.output_dir if self.journal_dir else None)
        if not runs:
            return None
        run = max(reversed(runs), key=lambda run: run.saved(checkpoint.name)[0] if checkpoint else 0)
        try:
            run.check_format()
        except NewerFormatError as error:
            warn_once(f"{error} Until then, this job records into a new run.")
            return None
        return run


def rewind_for(run: RunFolder, start: int) -> int:
    """A finished training stamps its final evaluation with the iteration at which a longer one resumes.

    That evaluation is of the very weights that are resumed, so it stays.
    """
    ends = (segment.written_end() for segment in run.segments() if segment.start.role == "training")
    return start + any(end and end.status == "completed" and end.iteration == start for end in ends)


def reports_elsewhere(run: RunFolder, trackers: dict[str, TrackerSettings]) -> bool:
    """Whether the user has opened a run of some tracker other than the one that `run` reports to."""
    return any(
        "id" in settings and Progress.load(run, name).id not in (None, settings["id"])
        for name, settings in trackers.items()
    )
