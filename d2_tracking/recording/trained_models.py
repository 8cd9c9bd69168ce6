"""Which of the models around a loop its training has changed."""

from weakref import WeakKeyDictionary

from torch.nn import Module

from ..compat import models
from ..observe.loop import Loop
from .placement import Placement
from .weights import Weights


class TrainedModels:
    """Samples the models in sight when it is made, which should be early in the training."""

    def __init__(self, in_sight: list[Module], is_late: bool) -> None:
        self._is_late = is_late  # Whether steps have been taken already.
        self._before = WeakKeyDictionary({model: Weights(model) for model in in_sight})

    def at_end(self, loop: Loop, placement: Placement, failed: bool) -> tuple[list[Module], list[Module]]:
        """Return the trained model, and others such as its average. After a failure, no tensor is read."""
        candidates = (model for model in loop.models() if not placement.is_untouched(model, failed))
        changed = [model for model in candidates if self._has_changed(model, failed)]
        if loop.model is not None:
            own = [loop.model]
        else:
            own = list(filter(models.has_gradients, changed)) or list(filter(models.was_updated, changed))
        return own, [model for model in changed if not any(models.is_part_of(model, each) for each in own)]

    def _has_changed(self, model: Module, failed: bool) -> bool:
        if (failed or self._is_late) and models.was_updated(model):
            return True
        if model not in self._before:  # It was made during the training, as by a hook.
            return not self._is_late
        return not failed and not self._before[model].are_those_of(model)
