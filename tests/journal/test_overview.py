"""The quick reading of a run, against the whole."""

import random
from pathlib import Path

import pytest

from d2_tracking import Run
from d2_tracking.journal import segment
from d2_tracking.journal.overview import Overview
from d2_tracking.journal.records import Log, Scalars
from tests.support.written import Written

SPARSE = ["bbox/AP", "day/sem_seg/mIoU", "panoptic_seg/PQ", "validation/total_loss"]


@pytest.fixture
def long(tmp_path):
    run, rng = Written(tmp_path), random.Random(0)
    for start, stop in ((0, 4000), (3000, 6000)):
        if start:
            run.end("stopped").begin(iteration=start, rewind=start)
        records = []
        for at in range(start, stop):
            sparse = {name: rng.random() for name in SPARSE if rng.random() < 0.005}
            records.append(Scalars(iteration=at, values={"total_loss": rng.random(), **sparse}))
        run.add(*records)
    return run.add(Log(iteration=6000, text="x" * 100_000))


def test_evaluations_and_the_latest_values_are_exact_and_the_rest_is_a_sample(long):
    whole, quick = Run.open(long.directory).metrics(), Overview(long.folder).series
    assert {name: quick[name] for name in SPARSE} == {name: whole[name] for name in SPARSE}
    assert 300 < len(quick["total_loss"]) < 700 and set(quick["total_loss"]) < set(whole["total_loss"])
    assert quick["total_loss"][-1] == whole["total_loss"][-1]
    brief = Overview(long.folder, is_brief=True)
    assert {name: brief.series[name] for name in brief.headlines} == {
        name: whole[name] for name in SPARSE[:3]
    }
    assert brief.iteration == 5999


def test_an_update_reads_only_what_is_new_and_waits_for_a_torn_line(long):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    run, line = (
        Overview(long.folder),
        segment.encode_line(Scalars(iteration=6000, values={"total_loss": 0.25})),
    )
    for part, latest in ((line[:30], 5999), (line[30:], 6000)):
        with long.path.open("ab") as file:
            file.write(part)
        before = bytes_read()
        run.update()
        assert bytes_read() - before < 1000
        assert run.iteration == latest


def test_a_later_resume_takes_back_what_was_read(long):
    run = Overview(long.folder)
    long.end("stopped").begin(iteration=1000, rewind=1000)
    run.update()
    assert max(at for points in run.series.values() for at, _ in points) < 1000
