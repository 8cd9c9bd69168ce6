"""Computes the validation loss: the mean of a model's training losses over a test set.

`ValidationLossHook` does so periodically in a trainer. Under `track`, `ValidationLoss` does so after each
evaluation, and `LossWithoutEvaluator` for the test sets that a trainer does not evaluate. None leaves a trace
in training: the model's state and the random generators are restored, and the images go through a copy of the
training's mapper.
"""

import math
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from detectron2.data.samplers import InferenceSampler
from detectron2.engine import BestCheckpointer, PeriodicWriter, TrainerBase
from detectron2.utils import comm
from torch.nn import Module
from torch.utils.data import DataLoader

from ...core.dispatcher import Order, dispatcher, on
from ...core.events import Evaluation
from ...core.feature import EvaluationFeature, Feature, Training
from ...core.naming import validation_series
from ...delivery.faults import log_errors
from ...upstream import configs, evaluators, models, side_effects, trainers
from ...upstream.configs import Config
from ...upstream.events import EvaluationEnded, EvaluationStarted, Loop, TrainingEnded, TrainingStarted
from ...upstream.side_effects import random_state_preserved, seed_generators
from ...upstream.trainers import PeriodicEvaluation
from ...util import logger, warn_once
from .loading import loaders_for_test_sets, repeatable, with_targets

Losses = dict[str, float]

_LOADER = "build_detection_test_loader(cfg, name, mapper=DatasetMapper(cfg, is_train=True))"
_READERS = (PeriodicWriter, BestCheckpointer)  # The hooks that read the storage.
_KEYS_WITHOUT_TARGETS = {"image", "file_name", "image_id", "height", "width"}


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
        self._loaders: Mapping[str, Any] | None = None  # By data set. A single loader has the name "".
        if data_loader is not None:
            try:
                len(data_loader)
            except TypeError:
                raise ValueError(
                    f"data_loader has no length, and a training loader never ends. Use {_LOADER}."
                ) from None
            self._loaders = {"": data_loader}
        self._period = period
        self._model = model

    def before_train(self) -> None:
        if self._loaders is None and getattr(self.trainer, "cfg", None) is None:
            raise ValueError(
                "This trainer has no `cfg` to name a test set. Give ValidationLossHook a data_loader."
            )
        hooks = trainers.hooks(self.trainer)
        if sum(isinstance(hook, ValidationLossHook) for hook in hooks) > 1:
            raise ValueError(
                "Two ValidationLossHooks would overwrite each other's series. "
                "Register one, and list the data sets in cfg.DATASETS.TEST."
            )
        if self in hooks:
            self._move_ahead_of_readers(hooks)

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if self._period and done % self._period == 0 and done != self.trainer.max_iter:
            self._do_eval()

    def after_train(self) -> None:
        if self.trainer.iter >= self.trainer.max_iter:  # After a failure, other ranks might not answer.
            self._do_eval()

    def _move_ahead_of_readers(self, hooks: list[Any]) -> None:
        """Move this hook ahead of the writers and `BestCheckpointer` in the trainer's list.

        `register_hooks` appends, and a scalar that is put after their turn is dropped or judged a period
        late. Moving is safe while the trainer walks the list, since the hooks that shift have had their turn.
        """
        own_index = hooks.index(self)
        for index in range(own_index):
            if isinstance(hooks[index], _READERS):
                hooks.insert(index, hooks.pop(own_index))
                return

    def _do_eval(self) -> None:
        model = self.trainer.model if self._model is None else self._model
        put_validation_losses(self.trainer, model, self._get_loaders)

    def _get_loaders(self) -> Mapping[str, Any]:
        if self._loaders is None:
            self._loaders = loaders_for_test_sets(self.trainer, self.trainer.cfg)
        return self._loaders


class ValidationLoss(EvaluationFeature):
    """Computes the loss on an evaluation's images when the evaluation ends, and adds it to the results.

    Whether it does so depends only on what every rank knows, since all or none must join its collective.
    """

    purpose = "record the validation loss"

    def __init__(
        self, evaluation: Evaluation, loop: Loop | None, last_trainer: TrainerBase | None, cfg: Config | None
    ) -> None:
        """
        Args:
            loop: the training loop in which the evaluation happens, if any.
            last_trainer: provides the training mapper if the loop has no trainer.
            cfg: the config that the script has set up last. It is used if neither the trainer nor the
                caller of `inference_on_dataset` has one.
        """
        super().__init__(evaluation)
        self._training_loop = loop
        self._last_trainer = last_trainer
        self._cfg = cfg

    @on(EvaluationEnded)
    def _ended(self, event: EvaluationEnded) -> None:
        start = event.start
        loop = self._training_loop
        trainer = loop.trainer if loop else None
        has_hook = trainers.has_hook(trainer, ValidationLossHook)
        if event.error or has_hook or start.evaluator is None or models.is_tta(start.model):
            return
        if trainer and event.follows_error:
            return
        cfg = next((each for each in (configs.of(trainer), start.cfg) if each is not None), self._cfg)
        on_all_ranks = _is_on_all_ranks(start)
        side_effects.await_metrics(trainer)
        iteration = int(loop.storage.iter) if loop else 0
        means = _validation_losses(
            start.model,
            lambda: {"": with_targets(start.loader, trainer or self._last_trainer, cfg)},
            iteration,
            on_all_ranks,
        )
        if not means:
            return
        # Hooks such as `BestCheckpointer` read the storage before the evaluation has its name, so the losses
        # are put there under provisional names.
        folder = None
        if cfg is not None and start.dataset and len(configs.test_sets(cfg)) > 1:
            folder = start.dataset
        series = validation_series(means[""], folder)
        if loop and loop.has_started and series.keys().isdisjoint(trainers.put_now(loop.storage)):
            loop.storage.put_scalars(**series, smoothing_hint=False)
            self.evaluation.provisional = list(series)
        self.evaluation.losses = means[""]


class LossWithoutEvaluator(Feature):
    """Computes the loss after each turn of a trainer's `EvalHook`, on the test sets that it has skipped.

    Without an evaluator, `DefaultTrainer.test` and `lazyconfig_train_net.py` run no inference, so there is no
    evaluation for `ValidationLoss` to follow.
    """

    order = Order.REPORTS
    purpose = "record the validation loss"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._evaluated: set[str | None] = set()  # The data sets on which inference has run. None is unknown.
        self._loaders: dict[str, Any] | None = None
        self._has_schedule = False  # Whether a hook says when to validate.
        self._is_needed = True  # False once every test set is known to be evaluated.

    @on(TrainingStarted)
    def _started(self, event: TrainingStarted) -> None:
        trainer = self.loop.trainer
        self._has_schedule = trainers.has_hook(trainer, ValidationLossHook)
        hook = trainers.stock_eval_hook(trainer)
        if hook and not self._has_schedule:
            self._has_schedule = True
            self.undo.enter_context(trainers.after_each_evaluation(hook, self._validate))

    @on(EvaluationStarted)
    def _evaluation_started(self, event: EvaluationStarted) -> None:
        if event.evaluator is not None:
            self._evaluated.add(event.dataset)

    @on(TrainingEnded)
    def _ended(self, event: TrainingEnded) -> None:
        has_trained = self.loop.trainer and self.loop.steps and not event.error
        if has_trained and not (self._has_schedule or self._evaluated) and self.training.ranks.is_main:
            warn_once(
                "This training has no validation loss, since it has no EvalHook and never evaluated. "
                "Register a ValidationLossHook."
            )

    def _validate(self) -> None:
        trainer = self.loop.trainer
        # `EvalHook` evaluates even after an error in the last step, when other ranks might not answer.
        if trainer is None or not self._is_needed or dispatcher.loops.is_unwinding:
            return
        with log_errors(self.purpose):
            self._is_needed = self._has_skipped_a_test_set()
            if self._is_needed:
                put_validation_losses(trainer, getattr(trainer, "model", self.loop.model), self._get_loaders)

    def _has_skipped_a_test_set(self) -> bool:
        """Return the same answer on every rank, although a script may evaluate on one rank alone."""
        cfg = self.training.config
        own_test_sets = [] if cfg is None else configs.test_sets(cfg)
        shards = comm.all_gather((self._evaluated, own_test_sets))
        self._evaluated = set().union(*(names for names, _ in shards))
        _, test_sets = shards[0]
        # An evaluation under a name that the config lacks may be of any of its test sets.
        return not self._evaluated or self._evaluated < set(test_sets)

    def _get_loaders(self) -> Mapping[str, Any]:
        if self._loaders is None:
            self._loaders = loaders_for_test_sets(self.loop.trainer, self.training.config, self._evaluated)
        return {name: loader for name, loader in self._loaders.items() if name not in self._evaluated}


def put_validation_losses(
    trainer: TrainerBase, model: Module, get_loaders: Callable[[], Mapping[str, DataLoader]]
) -> None:
    """Compute a model's losses on each loader, and put them into the storage. Every rank must call this."""
    side_effects.await_metrics(trainer)
    with dispatcher.observer.evaluating():
        means = _validation_losses(model, get_loaders, trainer.iter)
    for dataset, losses in means.items():
        trainer.storage.put_scalars(**validation_series(losses, dataset), smoothing_hint=False)


def _is_on_all_ranks(start: EvaluationStarted) -> bool:
    """Return whether every rank takes part in an evaluation.

    A script that evaluates on one rank alone gives that rank all the images, or tells the evaluator.
    """
    sampler = getattr(getattr(start.loader, "batch_sampler", None), "sampler", None)
    if not isinstance(sampler, InferenceSampler):
        return False
    return all(map(evaluators.is_distributed, evaluators.members(start.evaluator)))


def _validation_losses(
    model: Module,
    get_loaders: Callable[[], Mapping[str, DataLoader]],
    iteration: int,
    on_all_ranks: bool = True,
) -> dict[str, Losses]:
    """Log and return the mean losses by loader name. After an error on any rank, warn and return {}.

    With `on_all_ranks`, every rank must call this. Each then makes exactly one collective call, whatever goes
    wrong. That includes an error in `get_loaders`.
    """
    own_losses: dict[str, list[Losses]] = {}
    own_errors: list[str] = []

    def note_error(error: Exception) -> None:
        own_errors.append(f"{type(error).__name__}: {error}")

    with log_errors("compute the validation loss", note_error), random_state_preserved():
        for name, loader in get_loaders().items():
            own_losses[name] = _losses_per_image(model, repeatable(loader), iteration)
    shards = [(own_losses, own_errors)]
    if on_all_ranks:
        shards = comm.all_gather((own_losses, own_errors))
    images: dict[str, list[Losses]] = defaultdict(list)
    for losses_by_name, errors in shards:
        if errors:
            message = f"Tracking could not compute the validation loss ({errors[0]}). Training goes on."
            warn_once(message, __name__)
            return {}
        for name, losses in losses_by_name.items():
            if losses:  # A data set without images has no mean.
                images[name] += losses
    means = {name: _mean_losses(losses) for name, losses in images.items()}
    for name, mean in means.items():
        series = validation_series(mean, name)
        logger.info("%s", "  ".join(f"{key}: {value:.4g}" for key, value in series.items()))
    return means


def _losses_per_image(model: Module, loader: DataLoader, iteration: int) -> list[Losses]:
    """Return the losses of each of this rank's images, and leave the model as it was."""
    while isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module  # Its forward pass broadcasts buffers, which uneven shards would deadlock on.
    original = side_effects.ModelState(model)
    with torch.no_grad(), side_effects.scratch_storage(iteration), side_effects.alone():
        try:
            _set_validation_mode(model)
            prepared = side_effects.ModelState(model)
            losses = []
            for sample in _samples(loader):
                losses.append(_losses(model, sample))
                prepared.restore()  # Otherwise an image's loss would depend on the rank's earlier images.
            return losses
        finally:
            original.restore(thorough=True)


def _set_validation_mode(model: Module) -> None:
    """Switch to training mode, which returns losses, but keep batch norm and dropout in eval mode."""
    if not model.training:
        model.train()
    for module in model.modules():
        if side_effects.is_noisy(module):
            module.training = False
        if getattr(module, "vis_period", 0):
            module.vis_period = 0  # Otherwise the model would draw its proposals.


def _samples(loader: DataLoader) -> Iterator[Any]:
    """Yield batches of one image, since padding and normalising make a loss depend on the whole batch.

    A batch that is not detectron2's list of dicts is yielded whole.
    """
    for batch in loader:
        if isinstance(batch, list) and all(isinstance(each, dict) for each in batch):
            yield from ([each] for each in batch)
        else:
            yield batch


def _losses(model: Module, sample: Any) -> Losses:
    """Return the model's losses for one of `_samples`."""
    record = {}
    if isinstance(sample, list) and isinstance(sample[0], dict):
        record = sample[0]
    if "image" in record and set(record) <= _KEYS_WITHOUT_TARGETS:
        raise ValueError("the images come without targets; they need labels and a mapper with is_train=True")
    # Anchors and proposals are sampled at random, so each image gets a seed of its own.
    identity = record.get("image_id", os.path.basename(record.get("file_name", "")))
    seed_generators(zlib.crc32(ascii(identity).encode()))
    result = model(sample)
    if isinstance(result, torch.Tensor):
        return {"total_loss": float(result)}
    return {name: float(value) for name, value in result.items()}


def _mean_losses(images: list[Losses]) -> Losses:
    """Return the mean of each loss over the images, and the mean of their sum as "total_loss"."""
    values = defaultdict(list)
    for losses in images:
        with_total = {**losses, "total_loss": sum(losses.values())}
        for name, value in with_total.items():
            values[name].append(value)
    return {name: _mean(each) for name, each in values.items()}


def _mean(values: list[float]) -> float:
    """Return the mean from an exact sum, so that the order of the shards cannot matter."""
    if all(map(math.isfinite, values)):  # `fsum` raises for infinities of both signs.
        return math.fsum(values) / len(values)
    return sum(values) / len(values)
