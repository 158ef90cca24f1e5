"""Runs a kernel in Triton's interpreter on NumPy arrays, and checks every address that it touches.

TRITON_INTERPRET=1 would do so for the whole process, which could then compile nothing, and needs PyTorch's tensors.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from .triton_call import Launch

_LOCK = threading.Lock()  # the interpreter patches `tl`, and the devices of a mesh call from a thread each


def interpret(launch: Launch, *inputs: Any) -> tuple[np.ndarray, ...]:
    """Outputs start as NaN. bfloat16 is computed as float32, because the interpreter multiplies its bit patterns."""

    def held(dtype: Any) -> np.dtype:
        return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)

    outputs = [np.full(each.shape, np.nan, held(each.dtype)) for each in launch.outputs]
    arrays = [*(np.ascontiguousarray(each, held(each.dtype)) for each in inputs), *outputs]
    builder = interpreter.interpreter_builder
    with _LOCK, contextlib.ExitStack() as patches, np.errstate(all="ignore"):
        for function in (launch.kernel.fn, tl.zeros.fn):  # which see `tl` and `tl.core`
            patches.callback(interpreter._patch_lang(function).restore)
        patches.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call))
        # Triton 3.6's own calls int() on an array of shape [1], which newer NumPys refuse.
        patches.enter_context(mock.patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item())))
        for name, mask_at, allowed in (("create_masked_load", 0, arrays), ("create_masked_store", 1, outputs)):
            patches.enter_context(mock.patch.object(builder, name, _checked(getattr(builder, name), mask_at, allowed)))
        grid = (*launch.grid, 1, 1)[:3]
        builder.set_grid_dim(*grid)
        for index in np.ndindex(grid):
            builder.set_grid_idx(*index)
            launch.kernel(*map(_pointer, arrays), launch.constants)
    return tuple(array.astype(each.dtype) for array, each in zip(outputs, launch.outputs, strict=True))


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)


def _pointer(array: np.ndarray) -> tl.tensor:
    kind = tl.pointer_type(getattr(tl, array.dtype.name))
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def _checked(access: Callable[..., Any], mask_at: int, arrays: list[np.ndarray]) -> Callable[..., Any]:
    bounds = [np.lib.array_utils.byte_bounds(each) for each in arrays]

    def checked(pointers: Any, *args: Any) -> Any:
        used = pointers.data[args[mask_at].data.astype(bool)]
        if used.size and not any(low <= used.min() and used.max() < high for low, high in bounds):
            raise IndexError("a Triton kernel reads or writes outside its arrays")
        return access(pointers, *args)

    return checked
