"""Passing values between ranks, also at a store that torchrun keeps from one attempt to the next."""

import math

import pytest
import torch.distributed as dist

from d2_tracking.ranks import exchange
from d2_tracking.ranks.channel import RankChannel
from d2_tracking.ranks.exchange import Exchange, Seat


@pytest.mark.parametrize(
    "attempts",
    [
        # Each lists its ranks in the order of arrival, with their machine and its count of restarts.
        [[(0, 0, 0), (1, 1, 0)], [(0, 0, 0), (1, 1, 1)], [(1, 1, 1), (0, 0, 1)]],
        [[(0, 0, 0), None], [(1, 0, 1), (0, 0, 1)]],  # Rank 1 died early.
        [[(0, 0, 0), (1, 1, 0)], [(2, 2, 0), (0, 0, 0), (1, 1, 0)], [(1, 1, 0), (0, 0, 0)]],  # Elastic.
    ],
)
def test_each_attempt_has_one_name_of_its_own(monkeypatch, attempts):
    store, names = dist.HashStore(), []
    for number, ranks in enumerate(attempts):
        monkeypatch.setattr(exchange.process, "identify", lambda pid, number=number: number)
        found = set()
        for rank, machine, restarts in list(filter(None, ranks)) * 2:  # A process may open several channels.
            monkeypatch.setenv("GROUP_RANK", str(machine))
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
            found.add(exchange.attempt_at(store, rank, len(ranks)))
        assert len(found) == 1
        names += found
    assert len(set(names)) == len(attempts)


@pytest.fixture
def ranks():
    store = dist.HashStore()
    return [Exchange("test", Seat(store, rank, 3)) for rank in range(3)]


def test_gathering_waits_for_a_late_rank_and_passes_over_its_earlier_value(ranks):
    main, early, late = ranks
    early.post("window", 2)
    late.post("window", 1)
    looks = []

    def catch_up():
        looks.append(None)
        if len(looks) == 3:
            late.post("window", 2)

    assert main.gather("window", main.others, math.inf, catch_up, lambda value: value == 2) == {1: 2, 2: 2}


def test_a_wait_that_has_ended_still_gives_what_is_there_even_if_that_is_none(ranks):
    main, answering, _ = ranks
    answering.post("answer", None)
    assert main.gather("answer", main.others, seconds=0) == {1: None}
    assert main.gather("answer", main.others, math.inf, is_over=lambda: True) == {1: None}


def test_a_channel_whose_store_has_gone_waits_for_nobody():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    channel = RankChannel("test", Seat(store, 0, 2))
    channel.post("host", "node0")
    assert channel.latest("host", [0, 1]) == {0: "node0"}
    del store
    assert channel.gather("host", [1], math.inf) == {}
    assert channel.latest("host", [0]) is None
    channel.close()
