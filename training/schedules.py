"""Learning-rate schedules, with the conventions of transformers' Trainer."""

import math
from collections.abc import Callable

from ..configs.base import OptimizerConfig
from ..errors import UserError, check_choice

# From the share of the decay that is done to the share of the way from the final rate to the peak.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "wsd": lambda done: 1 - done,  # warm-up, stable, decay (arXiv 2404.06395)
}


def needs_last_step(config: OptimizerConfig) -> bool:
    """Returns whether the schedule in the `optimizer` section depends on the length of the run."""
    if callable(config.schedule):
        return False
    decays_to_the_end = config.schedule == "wsd" or (config.schedule in ("linear", "cosine") and not config.decay_steps)
    return decays_to_the_end or 0 < config.warmup_steps < 1


def make_schedule(config: OptimizerConfig, steps: int | None) -> Callable[[int], float]:
    """Returns the rate as a function of the updates already made. A warm-up starts at zero.

    `steps` may be None unless `needs_last_step`.
    """
    if callable(schedule := config.schedule):
        return lambda step: _call(schedule, step)
    check_choice("optimizer.schedule", schedule, _DECAYS)
    peak, final, decay = config.learning_rate, config.final_rate, _DECAYS[schedule]
    if config.schedule == "constant" and (final or config.decay_steps):
        raise UserError("optimizer.final_rate and optimizer.decay_steps need an optimizer.schedule that decays.")
    assert steps is not None or not needs_last_step(config)
    warmup = int(config.warmup_steps) if config.warmup_steps >= 1 else math.ceil(config.warmup_steps * (steps or 0))
    length = config.decay_steps or max((steps or 0) // 10 if config.schedule == "wsd" else (steps or 0) - warmup, 1)
    start = max((steps or 0) - length, warmup) if config.schedule == "wsd" else warmup

    def rate(step: int) -> float:
        if step < warmup:
            return peak * step / warmup
        return final + (peak - final) * decay(min(max(step - start, 0) / length, 1))

    return rate


def _call(function: Callable[[int], float], step: int) -> float:
    try:
        rate = float(function(step))
    except Exception as error:  # the user's own code
        raise UserError(f"optimizer.schedule({step}) failed: {type(error).__name__}: {error}") from error
    if not 0 <= rate < math.inf:
        raise UserError(f"optimizer.schedule({step}) is {rate}; a learning rate must be 0 or more.")
    return rate
