"""What the Pallas kernels for TPUs have in common."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Ref = Any  # a Pallas reference to an array in HBM, vector memory (VMEM) or scalar memory (SMEM)

LANES = 128  # the width of a vector register
MIB = 2**20


def call_pallas(kernel: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Returns `kernel(*arrays, interpret=…)`, which a TPU compiles and a CPU interprets.

    Only the version for the platform that the program is compiled for is lowered.
    """
    return jax.lax.platform_dependent(
        *arrays, cpu=functools.partial(kernel, interpret=True), default=functools.partial(kernel, interpret=False)
    )


def dot(a: jax.Array, b: jax.Array, a_axis: int = 1, b_axis: int = 0) -> jax.Array:
    """Returns the float32 product of two matrices of one dtype, contracted along the given axes."""
    # A user's default precision holds for float32 only: Mosaic refuses a higher one for bfloat16.
    precision = None if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jax.lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), precision, preferred_element_type=jnp.float32)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
