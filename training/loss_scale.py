"""Dynamic loss scaling, which keeps float16 gradients in range (arXiv 1710.03740)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MIN_LOSS_SCALE = 2.0**-14
GROWTH_INTERVAL = 1000  # finite steps after which the scale doubles


class LossScaleState(NamedTuple):
    """An optimizer's state together with the loss scale. The fields' names are part of the checkpoint format."""

    state: Any
    scale: jax.Array
    calm: jax.Array  # the number of steps since the scale last changed

    def next(self, state: Any, is_finite: jax.Array) -> "LossScaleState":
        """Returns the state after a step. An overflow halves the scale."""
        grows = is_finite & (self.calm + 1 >= GROWTH_INTERVAL)
        factor = jnp.where(grows, 2, jnp.where(is_finite, 1, 0.5))
        return LossScaleState(
            state=state,
            scale=jnp.maximum(self.scale * factor, MIN_LOSS_SCALE),
            calm=jnp.where(is_finite & ~grows, self.calm + 1, 0),
        )
