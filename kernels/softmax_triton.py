"""The arithmetic of `softmax.py` for Triton's kernels. Logits are in base 2, because a GPU computes exp2 directly."""

from typing import Any

import triton
import triton.language as tl

from . import softmax

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(softmax.LOWEST)


@triton.jit
def cap_tanh(dots: tl.tensor, C: tl.constexpr) -> Any:
    """Returns tanh(scale · dots / cap). It uses an exponential, because each vendor's library has its own tanh."""
    return 1 - 2 / (tl.exp(dots * (2 * C.scale / C.soft_cap)) + 1)


@triton.jit
def scaled_logits(dots: tl.tensor, C: tl.constexpr) -> Any:
    """Returns the base-2 logits of the dot products, with the scale and any soft cap, but without a bias or a mask."""
    if C.soft_cap > 0:
        return cap_tanh(dots, C) * C.soft_cap * LOG2_E
    else:
        return dots * (LOG2_E * C.scale)


@triton.jit
def initial_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """Returns the initial weighted sum of values [ROWS, WIDTH], running maximum and sum of exponentials [ROWS]."""
    return tl.full((ROWS, WIDTH), 0, tl.float32), tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 0, tl.float32)


@triton.jit
def online_update(
    logits: tl.tensor, values: tl.tensor, accumulator: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> Any:
    """Adds a tile of logits [rows, keys] and its values [keys, width] to the state, and returns the new state."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    weights = tl.exp2(logits - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None])
    return accumulator, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def finalize(accumulator: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> Any:
    """Returns the output and the natural log-sum-exp, which are zeros and -inf for a query that saw no key."""
    return accumulator / tl.where(row_sum == 0, 1, row_sum)[:, None], (row_max + tl.log2(row_sum)) / LOG2_E
