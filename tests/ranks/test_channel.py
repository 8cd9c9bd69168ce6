"""Ranks that made their own process group agree on their attempt, at a store that torchrun keeps."""

import pytest
import torch.distributed as dist

from d2_tracking.ranks import channel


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
        monkeypatch.setattr(channel.process, "identify", lambda pid, number=number: number)
        found = set()
        for rank, machine, restarts in list(filter(None, ranks)) * 2:  # A process may open several channels.
            monkeypatch.setenv("GROUP_RANK", str(machine))
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
            found.add(channel.attempt_at(store, rank, len(ranks)))
        assert len(found) == 1
        names += found
    assert len(set(names)) == len(attempts)
