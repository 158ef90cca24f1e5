"""Calls a TPU kernel on whichever device the program is compiled for."""

import functools
from collections.abc import Callable

import jax


def call_pallas(kernel: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Returns `kernel(*arrays, interpret=…)`, which a TPU compiles and a CPU interprets. Only one is lowered."""
    return jax.lax.platform_dependent(
        *arrays, cpu=functools.partial(kernel, interpret=True), default=functools.partial(kernel, interpret=False)
    )
