"""One rank asks others through the store. They answer on a thread, wherever their training is stuck."""

import json
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from .channel import RankChannel


class Questions:
    """Sends requests to other ranks and answers theirs, in JSON. All waiting ends once `is_over` says so."""

    def __init__(self, channel: RankChannel, is_over: Callable[[], bool]) -> None:
        self._channel, self._is_over = channel, is_over

    def ask(self, ranks: Iterable[int], request: Any, seconds: float) -> dict[int, Any]:
        """Return the answers that come in time. Only one rank may be asking at any moment."""
        name, asked = os.urandom(6).hex(), list(ranks)
        self._channel.write(f"request/{name}", json.dumps(request))
        self._channel.broadcast("question", json.dumps([name, asked]))
        texts = self._await({rank: f"answer/{name}/{rank}" for rank in asked}, seconds)
        return {rank: json.loads(text) for rank, text in texts.items()}

    def answer(self, question: str, respond: Callable[[Any], Any]) -> None:
        """Answer a question that the channel's news has brought, if it is for this rank."""
        (name, asked), channel = json.loads(question), self._channel
        if channel.rank in asked and (request := channel.read_one(f"request/{name}")):
            channel.write(f"answer/{name}/{channel.rank}", json.dumps(respond(json.loads(request))))

    def lead(self, work: Callable[[], str], seconds: float) -> str:
        """Of the ranks that call this at about the same time, one does the work. Each gets its text.

        The text is empty if it does not come in time.
        """
        channel = self._channel
        number = int(channel.read_one("rounds") or 0)
        leader = channel.announce(f"leader/{number}", str(channel.rank))
        if leader not in (None, str(channel.rank)):
            return str(json.loads(self._await({0: f"result/{number}"}, seconds).get(0, '""')))
        result = ""
        try:
            return (result := work())
        finally:
            channel.write(f"result/{number}", json.dumps(result))
            channel.write("rounds", str(number + 1))

    def _await(self, keys: dict[int, str], seconds: float) -> dict[int, str]:
        deadline, found = time.monotonic() + seconds, {}
        while True:
            is_last_look = self._is_over() or self._channel.lost or time.monotonic() > deadline
            missing = [rank for rank in keys if rank not in found]
            texts = self._channel.read([keys[rank] for rank in missing]) or []
            found.update({rank: text for rank, text in zip(missing, texts, strict=False) if text})
            if is_last_look or len(found) == len(keys):
                return found
            time.sleep(0.05)
