"""Means that stay exact when a step is split over microbatches and devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Mean(NamedTuple):
    """A mean as its numerator and denominator. Both are added up over the whole step, and then divided once."""

    total: Any
    weight: Any

    @property
    def divisor(self) -> Any:
        """The weight, however small it is. A mean of nothing is divided by 1, so that it is 0."""
        return self.weight + (self.weight == 0)


Means = dict[str, Mean]  # "loss" is minimised, and the others are only logged


def mean_over(present: jax.Array, values: jax.Array) -> Mean:
    """Returns the mean of `values` [examples] over the examples for which `present` [examples] is 1."""
    return Mean(jnp.sum(present * values), present.sum())


def add_up(parts: Sequence[Means]) -> Means:
    """Combines the means of several microbatches into the means over all of them."""
    return jax.tree.map(lambda first, *rest: sum(rest, first), *parts)
