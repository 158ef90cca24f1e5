"""The arithmetic of `softmax.py` for Triton's kernels. Logits are kept in base 2, which a GPU raises directly."""

from typing import Any

import triton
import triton.language as tl

from . import softmax

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(softmax.LOWEST)


@triton.jit
def squashed(dots: tl.tensor, C: tl.constexpr) -> Any:
    """tanh(scale · dots / cap), by an exponential: each maker's library has its own tanh."""
    return 1 - 2 / (tl.exp(dots * (2 * C.scale / C.cap)) + 1)


@triton.jit
def scaled(dots: tl.tensor, C: tl.constexpr) -> Any:
    if C.cap > 0:
        return squashed(dots, C) * C.cap * LOG2_E
    else:
        return dots * (LOG2_E * C.scale)


@triton.jit
def start(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """The weighted sum of values, the running maximum and the sum of exponentials."""
    return tl.full((ROWS, WIDTH), 0, tl.float32), tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 0, tl.float32)


@triton.jit
def advance(logits: tl.tensor, values: tl.tensor, weighted: tl.tensor, peak: tl.tensor, total: tl.tensor) -> Any:
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights, shrink = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink[:, None])
    return weighted, new_peak, total * shrink + tl.sum(weights, 1)


@triton.jit
def finish(weighted: tl.tensor, peak: tl.tensor, total: tl.tensor) -> Any:
    """The output and the natural log-sum-exp: zeros and -inf for a query that saw no key."""
    return weighted / tl.where(total == 0, 1, total)[:, None], (peak + tl.log2(total)) / LOG2_E
