"""Sharing W&B's one step counter with the script that owns the run.

Every committed row advances that counter, and W&B drops a row whose `step=` is behind it. A row of ours
would also commit one that the script is still filling. So once a script does either, our rows wait, and
take the steps that it passes over, or join its rows.
"""

import threading
from collections import deque
from typing import Any

from . import internals
from .ledger import Marks

_Row = dict[str, Any]


class SharedHistory:
    """Stands in for a run's `log`, and fits our rows in between the script's."""

    def __init__(self, run: Any) -> None:
        # What the run's wandb-core was given, by mark. It keeps that through an outage, unlike ours.
        self.handed: dict[str, Marks] = {}
        self.waiting: deque[_Row] = deque()
        self._lock = threading.RLock()
        self._free_step: int | None = None  # Known once the script has given a step.
        self._row_is_open = False
        self._log = internals.intercept_log(run, self)

    @classmethod
    def of(cls, run: Any) -> "SharedHistory":
        found = internals.log_interceptor(run)
        return found if isinstance(found, cls) else cls(run)

    def add(self, row: _Row) -> None:
        with self._lock:
            self.waiting.append(row)
            if self._free_step is None and not self._row_is_open:
                self.release()

    def release(self) -> None:
        with self._lock:
            while self.waiting:
                self._log(self.waiting.popleft())
            self._free_step, self._row_is_open = None, False

    def __call__(self, data: _Row, step: int | None = None, commit: bool | None = None) -> None:
        """The script's own `wandb.log`."""
        with self._lock:
            if isinstance(step, int):
                free = step if self._free_step is None else self._free_step
                while self.waiting and free <= step:
                    self._log(self.waiting.popleft(), free, free < step)
                    free += 1
                self._free_step = max(free, step + 1)
            self._log(data, step, commit)
            self._row_is_open = commit is False
            if self._free_step is not None and step is None and commit is not False:
                self._free_step += 1
            elif self._free_step is None and not self._row_is_open:
                self.release()
