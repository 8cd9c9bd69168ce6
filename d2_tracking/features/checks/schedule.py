"""Finding a learning rate that is never reached, and a start or a resume that does not do what was meant."""

import math
import os
from pathlib import Path

from ...capture.facts import ConfigSnapshot
from ...core.feature import Training
from ...core.findings import Mistake
from ...core.placement import Load
from ...journal.output_dir import OutputDir
from ...upstream.schedules import Schedule

_LONGEST_TRIAL = 100  # In iterations.


def warmup_mistake(schedule: Schedule, config: ConfigSnapshot) -> Mistake | None:
    """Find a warm-up that outlasts the training, or inside which the rate is already stepped down."""
    if _is_short_trial(schedule, config):
        return None
    if schedule.warmup >= schedule.length:
        end = schedule.length
        cause = f"all {end:,} iterations are warm-up"
        if "SOLVER.WARMUP_ITERS" in config.parameters:  # The scheduler knows only what is left of it.
            cause += f", since that is set to {config.parameters['SOLVER.WARMUP_ITERS']:,}"
    elif schedule.decay_in_warmup:
        end = schedule.decay_in_warmup
        cause = f"it is stepped down at iteration {end:,}, within the warm-up of {schedule.warmup:,}"
    else:
        return None
    cure = f"SOLVER.WARMUP_ITERS to {end // 10}"
    if config.is_lazy:
        cure = f"lr_multiplier.warmup_length to {end / 10 / schedule.length:.2g}"
    elif schedule.warmup < schedule.length:
        cure += f", or SOLVER.STEPS to iterations after {schedule.warmup:,}"
    return Mistake("warm-up", f"The learning rate never reaches {config.rate_key}: {cause}. Set {cure}.")


def _is_short_trial(schedule: Schedule, config: ConfigSnapshot) -> bool:
    """Return whether only a few iterations are run, of a schedule that suits a longer training.

    It does if its steps all lie beyond the end, or if it has none and a warm-up that any training outlasts.
    """
    if schedule.length > _LONGEST_TRIAL:
        return False
    steps = config.parameters.get("SOLVER.STEPS")
    if steps:
        return bool(min(steps) > schedule.length)
    return bool(config.parameters.get("SOLVER.WARMUP_ITERS", math.inf) < _LONGEST_TRIAL)


def rate_mistake(load: Load, rates: list[float], config: ConfigSnapshot) -> Mistake | None:
    """Find a rate that the script has set and a checkpoint has replaced. `rates` are those in use now."""
    built = load.effects.built_rates
    if rates != load.effects.loaded_rates or len(built) != len(rates):
        return None  # The script has set others since the load.
    changed = {ours: kept for ours, kept in zip(built, rates, strict=True) if not math.isclose(ours, kept)}
    if not changed:
        return None
    key = config.rate_key
    wanted = config.parameters.get(key)
    if wanted not in changed:
        wanted = max(changed)
    text = (
        f"The learning rate is set to {wanted:g}, but a resume keeps the {changed[wanted]:g} of "
        f"{load.file.name}. To train at the new {key}, set {config.weights_key} to that file and start in a "
        f"new directory, without --resume. Otherwise set {key} back."
    )
    return Mistake("learning rate", text)


def no_step_mistake(start: int, limit: int, config: ConfigSnapshot) -> Mistake:
    key = "train.max_iter" if config.is_lazy else "SOLVER.MAX_ITER"
    text = (
        f"No step is left: training resumes at iteration {start:,}, and {key} is {limit:,}. "
        f"Set {key} above {start:,} to train on, or start in a new directory."
    )
    return Mistake("steps", text)


def overwrite_mistake(training: Training, load: Load | None, config: ConfigSnapshot) -> Mistake | None:
    """Find the checkpoints of an unfinished training in the directory to which one from 0 will save.

    A training that no run knows is unfinished if it has left no `model_final.pth`.
    """
    loop = training.loop
    directories = [each.checkpointer.save_dir for each in loop.periodic_checkpointers()]
    if loop.trainer is None:  # A plain loop shows its checkpointer only after the first step.
        directories = [training.output_dir]
    if not (directories and directories[0]) or "://" in str(directories[0]):
        return None
    directory = os.path.realpath(directories[0])
    file = OutputDir(directory).last_checkpoint()
    if file is None or not file.is_file():
        return None
    if loop.trainer is None and load and load.file.resolve() == file.resolve():
        return None  # The loop goes on from it, and counts its iterations in its own way.
    saver = training.last_saver(directory)
    if saver:
        is_finished = saver.run_status().status == "completed"
    else:
        is_finished = any(Path(directory).glob("*_final.pth"))
    if is_finished:
        return None
    key = "train.output_dir" if config.is_lazy else "OUTPUT_DIR"
    text = (
        "Training starts at iteration 0, and will overwrite the checkpoints of an unfinished training, "
        f"whose last is {file}. Give --resume or resume=True to go on from that, "
        f"or set {key} to a new directory."
    )
    return Mistake("checkpoints", text)
