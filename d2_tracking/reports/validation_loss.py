"""`ValidationLossHook`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from detectron2.engine import BestCheckpointer, PeriodicWriter

from ..compat import storages, validation
from ..compat.evaluation_hooks import PeriodicEvaluation
from ..recording.job import job
from ..recording.names import validation_series
from . import loss_data
from .losses import validation_losses

_LOADER = "build_detection_test_loader(cfg, name, mapper=DatasetMapper(cfg, is_train=True))"
_READERS = (PeriodicWriter, BestCheckpointer)


class ValidationLossHook(PeriodicEvaluation):
    """Puts `validation/total_loss` and its parts into the storage, whenever `EvalHook` would evaluate.

    Register it on every rank. Training goes exactly as it would without it.
    """

    def __init__(self, period: int, data_loader: Any = None, model: torch.nn.Module | None = None) -> None:
        """
        Args:
            period: iterations between validations. With 0, only after training.
            data_loader: yields this rank's share of the images once, with their targets. By default the
                test sets of the trainer's config.
            model: by default the trainer's.
        """
        if not isinstance(period, int | Integral) or isinstance(period, bool) or period < 0:
            raise ValueError(f"period must be a whole number of iterations, 0 or more, not {period!r}.")
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if isinstance(data_loader, str):
            raise TypeError(f"data_loader must be a loader, not a data set's name. Use {_LOADER}.")
        if data_loader is not None:
            try:
                len(data_loader)
            except TypeError:
                raise ValueError(
                    f"data_loader has no length, and a training loader never ends. Use {_LOADER}."
                ) from None
        self._period = period
        self._loaders: Mapping[str, Any] | None = None if data_loader is None else {"": data_loader}
        self._model = model

    def before_train(self) -> None:
        if self._loaders is None and getattr(self.trainer, "cfg", None) is None:
            raise ValueError(
                "This trainer has no `cfg` to name a test set. Give ValidationLossHook a data_loader."
            )
        hooks = storages.hooks(self.trainer)
        if sum(isinstance(hook, ValidationLossHook) for hook in hooks) > 1:
            raise ValueError(
                "Two ValidationLossHooks would overwrite each other's series. "
                "Register one, and list the data sets in cfg.DATASETS.TEST."
            )
        # `register_hooks` appends, and what is put after a reader's turn is dropped or judged a period late.
        # Moving up is safe while the trainer walks the list: all that is passed has had its turn.
        place = hooks.index(self) if self in hooks else 0
        if readers := [at for at, hook in enumerate(hooks[:place]) if isinstance(hook, _READERS)]:
            hooks.insert(readers[0], hooks.pop(place))

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if self._period and done % self._period == 0 and done != self.trainer.max_iter:
            self._do_eval()

    def after_train(self) -> None:
        if self.trainer.iter >= self.trainer.max_iter:  # After a failure, other ranks might not answer.
            self._do_eval()

    def _do_eval(self) -> None:
        validation.await_metrics(self.trainer)
        model = self.trainer.model if self._model is None else self._model
        with job.observer.evaluating():
            means = validation_losses(model, self._get_loaders, self.trainer.iter)
        for dataset, losses in means.items():
            self.trainer.storage.put_scalars(**validation_series(losses, dataset), smoothing_hint=False)

    def _get_loaders(self) -> Mapping[str, Any]:
        if self._loaders is None:
            loaders = loss_data.test_loaders(self.trainer, self.trainer.cfg)
            self._loaders = loaders if len(loaders) > 1 else {"": next(iter(loaders.values()))}
        return self._loaders
