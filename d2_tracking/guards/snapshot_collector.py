"""Collecting the ranks' snapshots, and telling who has fallen silent, without comparing clocks."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import psutil

from ..journal import process
from ..ranks.channel import RankChannel
from .snapshots import DEAD, STOPPED, UNGUARDED, UNKNOWN, Snapshot


class SnapshotCollector:
    """Reads the ranks' snapshots during one stall. A rank whose snapshot stops changing counts as silent."""

    def __init__(self, channel: RankChannel, silent_seconds: float) -> None:
        self._channel = channel
        self._silent_seconds = silent_seconds
        self._heard: dict[int, tuple[float, str]] = {}  # Each rank's latest text, and when that was new.
        self._answered = time.monotonic()

    @property
    def cut_off(self) -> bool:
        return time.monotonic() - self._answered > self._silent_seconds

    def collect(self, ranks: Sequence[int]) -> list[Snapshot] | None:
        """Return the snapshots of these ranks, or None if the store does not answer."""
        texts = self._channel.read(f"snapshot/{rank}" for rank in ranks)
        if texts is None:
            return None
        now = self._answered = time.monotonic()
        for rank, text in zip(ranks, texts, strict=True):
            if rank not in self._heard or self._heard[rank][1] != text:
                self._heard[rank] = now, text
        snapshots = []
        for rank in ranks:
            when, text = self._heard[rank]
            snapshot = Snapshot.decode(text) if text else Snapshot(rank)
            if now - when > self._silent_seconds:
                snapshot = replace(snapshot, silence=snapshot.silence or (UNKNOWN if text else UNGUARDED))
            elif now - when > self._silent_seconds / 2:
                snapshot = replace(snapshot, stalled=0, still=0)  # Too old to convict it on.
            snapshots.append(snapshot)
        return self._diagnosed(snapshots) if any(snapshot.silence for snapshot in snapshots) else snapshots

    def kill(self, snapshots: Sequence[Snapshot]) -> None:
        """Kill the stopped ranks of this machine, which cannot end themselves."""
        stopped = {snapshot.rank for snapshot in snapshots if snapshot.silence == STOPPED}
        for rank, identity in self._channel.neighbours().items():
            if rank in stopped and process.is_alive(identity):
                with suppress(psutil.Error):
                    psutil.Process(identity["pid"]).kill()

    def _diagnosed(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        causes = {}
        for rank, identity in self._channel.neighbours().items():
            with suppress(psutil.Error):
                if (alive := process.is_alive(identity)) is False:
                    causes[rank] = DEAD
                elif alive and "stop" in psutil.Process(identity["pid"]).status():
                    causes[rank] = STOPPED
        return [replace(s, silence=causes.get(s.rank, s.silence)) if s.silence else s for s in snapshots]
