"""Which timings give which finding."""

import random

import pytest

from d2_tracking.diagnosis import pace
from d2_tracking.diagnosis.pace import Machine, Report
from d2_tracking.diagnosis.stopwatch import Timing


def reports(work, data=None, spread=0.0, seed=0, cores=16, workers=2):
    """Two windows of ranks that meet in each step. `work` and `data` give each rank's usual seconds."""
    draw, data = random.Random(seed), data or [0] * len(work)
    windows = []
    for _ in range(2):
        timings = [[] for _ in work]
        for _ in range(50):
            owns = [
                each * draw.lognormvariate(0, spread) + wait for each, wait in zip(work, data, strict=True)
            ]
            for rank, own in enumerate(owns):
                timings[rank].append(Timing(max(owns), data[rank], [(0.0, max(owns) - own)]))
        windows.append(list(map(pace.summarise, timings)))
    return {
        rank: Report(Machine(f"node{rank // 4}", cores, 0, workers), *pair)
        for rank, pair in enumerate(zip(*windows, strict=True))
    }


def found(said, standing=None):
    return pace.bottleneck(said, len(said), standing)


@pytest.mark.parametrize("ranks", [1, 2, 8, 64])
@pytest.mark.parametrize("spread", [0, 0.3, 0.7])
def test_ranks_that_differ_only_by_chance_get_no_finding(ranks, spread):
    assert not any(found(reports([0.2] * ranks, [0.004] * ranks, spread, seed)) for seed in range(10))


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("spread", [0, 0.3])
def test_a_rank_at_twice_the_others_time_is_named_with_its_host(ranks, spread):
    for seed in range(10):
        slow = seed % ranks
        result = found(reports([0.4 if rank == slow else 0.2 for rank in range(ranks)], None, spread, seed))
        assert (result.kind, result.rank) == ("slow_rank", slow)
        assert result.text.startswith(f"rank {slow} on node{slow // 4} holds the other ranks back")


def test_a_slow_machines_other_ranks_are_listed():
    assert (
        "Slow as well: ranks 4, 6-7, on node1."
        in found(reports([0.2] * 4 + [0.4, 0.5, 0.4, 0.4] + [0.2] * 8)).text
    )


def test_one_rank_that_waits_for_data_is_named_for_that():
    result = found(reports([0.2] * 4, [0, 0, 0.3, 0]))
    assert (result.kind, result.rank) == ("slow_data", 2)
    assert result.text.startswith("rank 2 on node0 waits for data: 300 ms of a step of 500 ms (60 %).")


@pytest.mark.parametrize(
    ("cores", "workers", "advice"),
    [
        (32, 2, "NUM_WORKERS is 2, and node0 has 32 cores for 4 ranks. Raise DATALOADER.NUM_WORKERS to 4."),
        (8, 0, "NUM_WORKERS is 0, and node0 has 8 cores for 4 ranks. Raise DATALOADER.NUM_WORKERS to 1."),
        (8, 4, "NUM_WORKERS is 4, and node0 has 8 cores for 4 ranks. No core is left for another worker"),
        (8, None, "NUM_WORKERS is not known"),
    ],
)
def test_the_advice_for_slow_data_fits_the_cores(cores, workers, advice):
    result = found(reports([0.2] * 4, [0.2] * 4, cores=cores, workers=workers))
    assert (result.kind, result.rank) == ("slow_data", None)
    assert result.text.startswith("All ranks wait for data") and advice in result.text


def test_trouble_in_one_window_alone_is_no_finding():
    even, slow = reports([0.2, 0.2]), reports([0.2, 0.9], [0.9, 0])
    assert not found({rank: even[rank]._replace(later=slow[rank].later) for rank in even})


def test_a_finding_stands_near_its_threshold_and_goes_or_changes_with_its_cause():
    standing = found(reports([0.2, 0.4]))
    assert not found(reports([0.2, 0.28])) and found(reports([0.2, 0.28]), standing) is standing
    assert found(reports([0.2, 0.2]), standing) is None
    assert found(reports([0.4, 0.2]), standing).rank == 0
    assert found(reports([0.2, 0.4], [3, 3]), standing).kind == "slow_data"


def test_there_are_two_series_for_any_number_of_ranks():
    windows = [each.later for each in reports([0.1] * 63 + [0.3], [0.1] * 64).values()]
    assert pace.series(windows) == pytest.approx(
        {"diagnosis/data_wait_percent": 25, "diagnosis/rank_spread_percent": 50}
    )
