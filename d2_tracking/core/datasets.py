"""Recording the data sets that a run trains and tests on, each once, and the table that lists them.

The work is done on a thread of the run's segment, in the order of the calls.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from ..capture.datasets import ImageKeys, describe_training_sets
from ..journal.folder import RunFolder
from ..journal.records import DATA_SETS, Cell, Dataset, Table
from ..journal.redaction import redact
from ..journal.rules import datasets_by_name
from ..upstream import loaders
from .segment_writer import SegmentWriter
from .tracked_run import TrackedRun

_COLUMNS = ["name", "used to", "images", "objects", "classes", "digest"]
# Reading records holds the GIL, which the training thread needs after each of torch's operations.
_WORK_SECONDS = 0.001
_PAUSE_SECONDS = 0.02

_loaded_before: WeakKeyDictionary[Any, ImageKeys] = WeakKeyDictionary()  # By training loader.
_test_sets_of: WeakKeyDictionary[SegmentWriter, set[tuple[str, ...]]] = WeakKeyDictionary()


def note_loaded_sets(loader: Any, loaded: ImageKeys) -> None:
    """Remember which data sets were loaded when a training loader was built. Its records may be theirs."""
    _loaded_before[loader] = dict(loaded)


def record_training_sets(run: TrackedRun, iteration: int, loader: Any) -> None:
    """Record those of a training loader's data sets that the open run lacks, with the instances per class."""
    records = loaders.records_of(loader)
    if records is None:
        return
    segment = run.segment
    description = run.description
    configured = description.config.datasets("train") if description.config else []
    loaded = next((sets for built, sets in _loaded_before.items() if built is loader), {})

    def record() -> None:
        slowly = paced(records, segment.is_ending)
        datasets, per_class = describe_training_sets(slowly, configured, loaded, description.classes)
        has_added = _add(run.folder, segment, iteration, datasets)
        if has_added and per_class:
            segment.append(replace(per_class, iteration=iteration))

    segment.datasets.submit("record the training set", record)


def record_test_set(run: TrackedRun, iteration: int, dataset: Dataset | None) -> None:
    """Record an evaluation's test set, unless that is unknown or the open run has it."""
    segment = run.segment
    submitted = _test_sets_of.setdefault(segment, set())
    if dataset is None or _identity(dataset) in submitted:
        return
    submitted.add(_identity(dataset))

    def record() -> None:
        _add(run.folder, segment, iteration, [dataset])

    segment.datasets.submit("record the test set", record)


def paced(records: Sequence[Any], is_awaited: threading.Event) -> Iterator[Any]:
    """Yield the records with pauses, which leave training its speed. There are none while `is_awaited`."""
    pause_at = time.monotonic() + _WORK_SECONDS
    for record in records:
        yield record
        if time.monotonic() > pause_at:
            is_awaited.wait(_PAUSE_SECONDS)
            pause_at = time.monotonic() + _WORK_SECONDS


def _identity(dataset: Dataset) -> tuple[str, ...]:
    return redact(dataset.name), dataset.split, dataset.digest


def _add(folder: RunFolder, segment: SegmentWriter, iteration: int, datasets: list[Dataset]) -> bool:
    """Append the data sets that the run's journal lacks, and then the table. Return whether there are any."""
    recorded = list(folder.events(Dataset))
    known = set(map(_identity, recorded))
    new = [replace(each, iteration=iteration) for each in datasets if _identity(each) not in known]
    if new:
        segment.append(*new, _table(recorded + new))
    return bool(new)


def _table(datasets: list[Dataset]) -> Table:
    """Return the table of a run's data sets, under the names that `Run.datasets` gives them."""
    rows: list[list[Cell]] = []
    for name, first in datasets_by_name(datasets).items():
        splits = [each.split for each in datasets if (each.name, each.digest) == (first.name, first.digest)]
        uses = " and ".join(dict.fromkeys(splits))
        rows.append([name, uses, first.images, first.objects, len(first.classes), first.digest])
    # Trackers show a table's latest iteration, so this one must not sit before an earlier one.
    iteration = max(each.iteration for each in datasets)
    return Table(iteration=iteration, name=DATA_SETS, columns=_COLUMNS, rows=rows)
