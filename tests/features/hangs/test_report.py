from dataclasses import replace

import pytest

from d2_tracking.features.hangs.report import headline, report
from d2_tracking.features.hangs.snapshots import STOPPED, UNKNOWN, Snapshot, compared, is_hang

STACK = "\n".join(f'  File "library.py", line {line}, in function\n    call()' for line in range(30))


def in_backward(rank, **changes):
    fields = {"phase": "step", "waiting": "backward", "place": "train.py:9", "iteration": 26, "stack": STACK}
    return Snapshot(rank, stalled=300, **fields | changes)


def test_the_odd_rank_out_of_256_comes_first():
    ranks = [in_backward(rank) for rank in range(256)]
    ranks[77] = in_backward(77, waiting="barrier", place="my_hook.py:41", iteration=25, stack="its own")
    assert headline(ranks) == (
        "rank 77 has waited 300 s in barrier at my_hook.py:41, iteration 25; "
        "ranks 0-76, 78-255 are in backward at train.py:9, iteration 26"
    )
    assert report(ranks).count("Stack of") == 2


def test_the_report_stays_short_when_256_ranks_all_differ():
    ranks = [in_backward(rank, place=f"train.py:{rank}", stack=f"{STACK}{rank}") for rank in range(0, 256, 2)]
    ranks += [Snapshot(rank, silence=UNKNOWN) for rank in range(1, 256, 2)]
    assert headline(ranks).startswith("ranks 1, 3, 5, 7, 9, 11 and 122 more do not answer")
    assert len(headline(ranks)) < 400 and len(report(ranks).splitlines()) < 260


def test_a_rank_that_may_be_computing_metrics_with_the_gil_held_is_no_hang():
    waiting = in_backward(1, phase="evaluation", waiting="barrier")
    assert not is_hang([Snapshot(0, "evaluation", silence=UNKNOWN), waiting], 300)
    assert is_hang([Snapshot(0, "evaluation", silence=STOPPED), waiting], 300)
    assert is_hang([Snapshot(0, "step", silence=UNKNOWN), in_backward(1)], 300)


def copying(rank, count, phase="step", place="train.py:9", groups=None, **changes):
    """A rank at a copy to the host, which is where NCCL leaves those that wait."""
    stalled, counts = 300 * (phase in ("step", "data")), {"0": 1804289383 + count, **(groups or {})}
    return Snapshot(rank, phase, None, place, 26, stalled, STACK, still=300, counts=counts, **changes)


def test_ranks_that_lag_come_first_however_many_they_are():
    ranks = [copying(0, 12), *(copying(rank, 9, "data", "mapper.py:3") for rank in (1, 2, 3))]
    assert headline(compared(ranks)) == (
        "ranks 1-3 have waited 300 s in data loading at mapper.py:3, iteration 26, 3 collectives behind; "
        "rank 0 is in a step at train.py:9, iteration 26"
    )


@pytest.mark.parametrize(("count", "how"), [(13, "ahead"), (11, "behind")])
def test_at_one_line_the_rank_whose_count_differs_comes_first(count, how):
    ranks = [copying(0, 12, place="log.py:1"), copying(1, 12), copying(2, count), copying(3, 12)]
    assert headline(compared(ranks)).startswith(
        f"rank 2 has spent 300 s in a step at train.py:9, iteration 26, 1 collective {how};"
    )


def test_those_that_wait_in_their_machines_group_are_not_blamed_for_lagging_in_the_worlds():
    ranks = [copying(0, 5, "step", "norm.py:2", {"a": 8}), copying(1, 5, "data", "mapper.py:3", {"a": 7})]
    ranks += [copying(rank, 6, groups={"b": 70}) for rank in (2, 3)]
    assert headline(compared(ranks)).startswith("rank 1 has waited")


def test_a_rank_that_has_gone_to_another_group_than_the_rest_comes_first():
    ranks = [copying(rank, 5 + (rank != 2), groups={"other": 3 + (rank == 2)}) for rank in range(3)]
    assert headline(compared(ranks)).startswith("rank 2 has spent")


def test_weak_evidence_names_nobody():
    assert headline(compared([copying(0, 12), copying(1, 13)])).startswith("no rank stands out: ")
    assert "none can be named" in report(compared([copying(0, 12), copying(1, 12)]))


def test_with_equal_counts_the_flight_recorder_decides_if_every_rank_has_one():
    ranks = [copying(rank, 12, unfinished="all_reduce of 6 values") for rank in range(3)]
    ranks[1] = copying(1, 12, unfinished="broadcast of 1 value", called_at="sync.py:8")
    first, _ = headline(compared(ranks)).split("; ")
    assert first.startswith("rank 1 ") and first.endswith("waiting for broadcast of 1 value from sync.py:8")
    assert headline(compared([*ranks, copying(3, 12)])).startswith("ranks 0-3 ")


def test_a_first_step_is_a_hang_only_once_every_rank_waits():
    waiting = copying(0, 3, "start-up")
    assert not is_hang(compared([waiting, copying(1, 2, "start-up", "compile.py:1")]), 300)
    assert not is_hang(compared([waiting, copying(1, 3, "start-up")]), 300)
    tuning = [replace(each, waiting="backward") for each in (waiting, copying(1, 2, "start-up"))]
    assert not is_hang(compared(tuning), 300)
    assert is_hang(compared([waiting, copying(1, 2, "start-up")]), 300)
    assert is_hang(compared([copying(rank, 3, "start-up", unfinished="all_reduce") for rank in (0, 1)]), 300)
