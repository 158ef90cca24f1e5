"""Learning-rate schedules, with the conventions of transformers' Trainer."""

import math
from collections.abc import Callable

from ..configs.base import OptimizerConfig
from ..errors import UserError, check_choice

# Each maps the decay's progress, from 0 to 1, to a level: 1 is the peak rate, and 0 is the final rate.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "wsd": lambda progress: 1 - progress,  # warm-up, stable, decay (arXiv 2404.06395)
}


def needs_last_step(config: OptimizerConfig) -> bool:
    """Returns whether the schedule depends on the length of the run."""
    if callable(config.schedule):
        return False
    decays_to_the_end = config.schedule == "wsd" or (config.schedule in ("linear", "cosine") and not config.decay_steps)
    return decays_to_the_end or 0 < config.warmup_steps < 1


def make_schedule(config: OptimizerConfig, steps: int | None) -> Callable[[int], float]:
    """Returns the learning rate as a function of the number of steps that are done. A warm-up starts at zero.

    `steps` is the length of the run. It may be None unless `needs_last_step` is true.
    """
    schedule = config.schedule
    if callable(schedule):
        return lambda step: _call_user_schedule(schedule, step)
    check_choice("optimizer.schedule", schedule, _DECAYS)
    if schedule == "constant" and (config.final_rate or config.decay_steps):
        raise UserError("optimizer.final_rate and optimizer.decay_steps need an optimizer.schedule that decays.")
    assert steps is not None or not needs_last_step(config)
    total_steps = steps or 0

    warmup = int(config.warmup_steps) if config.warmup_steps >= 1 else math.ceil(config.warmup_steps * total_steps)
    if schedule == "wsd":
        decay_steps = config.decay_steps or max(total_steps // 10, 1)
        decay_start = max(total_steps - decay_steps, warmup)
    else:
        decay_steps = config.decay_steps or max(total_steps - warmup, 1)
        decay_start = warmup

    def rate(step: int) -> float:
        if step < warmup:
            return config.learning_rate * step / warmup
        progress = min(max(step - decay_start, 0) / decay_steps, 1)
        return config.final_rate + (config.learning_rate - config.final_rate) * _DECAYS[schedule](progress)

    return rate


def _call_user_schedule(function: Callable[[int], float], step: int) -> float:
    try:
        rate = float(function(step))
    except Exception as error:  # the user's code may raise anything
        raise UserError(f"optimizer.schedule({step}) failed: {type(error).__name__}: {error}") from error
    if not 0 <= rate < math.inf:
        raise UserError(f"optimizer.schedule({step}) is {rate}; a learning rate must be 0 or more.")
    return rate
