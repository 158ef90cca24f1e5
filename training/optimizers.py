"""Optimizers and learning-rate schedules, with the conventions of transformers' Trainer."""

from collections.abc import Mapping

import optax
from ml_collections import ConfigDict

from ..errors import UserError, check_choice
from ..layers.parameters import Spec


def make_schedule(config: ConfigDict, steps: int) -> optax.Schedule:
    """The rate, by the number of updates already made. A warm-up starts at zero."""
    peak, remaining = config.learning_rate, max(steps - config.warmup_steps, 1)
    decays = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, 0.0, remaining),
        "cosine": optax.cosine_decay_schedule(peak, remaining),
    }
    check_choice("optimizer.schedule", config.schedule, decays)
    warmup = optax.linear_schedule(0.0, peak, max(config.warmup_steps, 1))
    return optax.join_schedules([warmup, decays[config.schedule]], [config.warmup_steps])


def make_optimizer(config: ConfigDict, specs: Mapping[str, Spec]) -> optax.GradientTransformation:
    """The direction of an update. The step clips the gradient before it and applies the learning rate after it.

    The rate is thus an argument of the compiled step, which stays in the cache when the schedule changes.
    """
    if config.eps < 1e-30:
        raise UserError(f"optimizer.eps is {config.eps}; it must be at least 1e-30.")
    directions = {"adamw": optax.scale_by_adam(config.b1, config.b2, config.eps), "sgd": optax.identity()}
    check_choice("optimizer.name", config.name, directions)
    decayed = {name: spec.is_matrix for name, spec in specs.items()}
    return optax.chain(directions[config.name], optax.add_decayed_weights(config.weight_decay, decayed))
