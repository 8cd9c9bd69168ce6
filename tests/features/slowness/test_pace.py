"""Which timings give which finding."""

import random

import pytest

from d2_tracking.features.slowness import pace
from d2_tracking.features.slowness.pace import RankHost, RankPace
from d2_tracking.features.slowness.timing import Windows


class Job:
    """Ranks that meet in each step."""

    def __init__(self, ranks, spread=0.0, seed=0, cores=16, workers=2):
        self.windows, self.timed = [Windows(has_peers=ranks > 1) for _ in range(ranks)], 0
        self._machines = [RankHost(f"node{rank // 4}", cores, 0, workers) for rank in range(ranks)]
        self._draw, self._spread, self._number, self._last = random.Random(seed), spread, 0, []

    def window(self, work, data=None):
        """Takes 50 steps, given each rank's usual seconds. Returns the reports, from the second time on."""
        data, timings = data or [0] * len(work), [[] for _ in work]
        self._number += 1
        for step in range(50 * self._number, 50 * self._number + 50):
            owns = [
                w * self._draw.lognormvariate(0, self._spread) + d for w, d in zip(work, data, strict=True)
            ]
            longest = max(owns)
            for rank, windows in enumerate(self.windows):
                is_timed = windows.stride and not step % windows.stride
                self.timed += bool(is_timed)
                timings[rank].append(
                    (longest, data[rank], [(0.0, longest - owns[rank])] if is_timed else None)
                )
        earlier = self._last
        self._last = [
            each.summarise(self._number, own) for each, own in zip(self.windows, timings, strict=True)
        ]
        return dict(enumerate(map(RankPace, self._machines, earlier, self._last)))

    def findings(self, stretches):
        """Returns each change of the finding, with the window in which it came."""
        changes, standing = [], None
        for windows, *seconds in stretches:
            for _ in range(windows):
                if (said := self.window(*seconds)) and (now := found(said, standing)) is not standing:
                    changes.append((self._number, now and (now.kind, now.rank)))
                    standing = now
        return changes


def reports(work, data=None, spread=0.0, seed=0, **machine):
    (job := Job(len(work), spread, seed, **machine)).window(work, data)
    return job.window(work, data)


def found(said, standing=None):
    return pace.find_bottleneck(said, len(said), standing)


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
    assert pace.pace_series(windows) == pytest.approx(
        {"diagnosis/data_wait_percent": 25, "diagnosis/rank_spread_percent": 50}
    )


@pytest.mark.parametrize("spread", [0, 0.3])
def test_a_long_even_job_gets_no_finding_and_few_of_its_steps_are_timed(spread):
    assert not (job := Job(4, spread)).findings([(200, [0.2] * 4)])
    assert job.timed / (4 * 200 * 50) < 0.06


@pytest.mark.parametrize("seed", range(5))
def test_a_rank_that_slows_down_late_or_recovers_is_noticed_within_200_steps(seed):
    even, slow = [0.2] * 4, [0.2, 0.2, 0.4, 0.2]
    (began, what), (ended, nothing) = Job(4, 0.2, seed).findings([(30, even), (30, slow), (30, even)])
    assert 30 < began <= 33 and what == ("slow_rank", 2) and 60 < ended <= 63 and nothing is None


def test_a_slow_rank_is_not_reported_again_when_all_ranks_slow_down_alike():
    assert Job(2).findings([(10, [0.2, 0.4]), (10, [0.4, 0.8])]) == [(2, ("slow_rank", 1))]


def test_slowness_that_moves_to_another_rank_at_the_same_pace_is_followed():
    changes = Job(2, 0.1).findings([(5, [0.2, 0.4]), (100, [0.4, 0.2])])
    assert [what for _, what in changes if what] == [("slow_rank", 1), ("slow_rank", 0)]
