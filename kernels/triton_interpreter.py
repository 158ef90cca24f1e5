"""Runs a kernel in Triton's interpreter on NumPy arrays, and checks every address that it touches.

TRITON_INTERPRET=1 is not used, because it needs PyTorch's tensors and applies to the whole process, which could then
compile nothing.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from .triton_launch import KernelLaunch

_LOCK = threading.Lock()  # the interpreter patches `tl`, and each device of a mesh calls from its own thread


def interpret(launch: KernelLaunch, *inputs: Any) -> tuple[np.ndarray, ...]:
    """Runs every program of the launch's grid, and returns the outputs. Elements that no program writes are NaN."""
    outputs = [np.full(output.shape, np.nan, _compute_dtype(output.dtype)) for output in launch.outputs]
    arrays = [np.ascontiguousarray(array, _compute_dtype(array.dtype)) for array in inputs] + outputs
    builder = interpreter.interpreter_builder
    with _LOCK, contextlib.ExitStack() as patches, np.errstate(all="ignore"):

        def patch(owner: Any, name: str, value: Any) -> None:
            patches.enter_context(mock.patch.object(owner, name, value))

        # Triton patches the modules among a function's globals: `tl` for the kernel, and `tl.core` for `tl.zeros`.
        for function in (launch.kernel.fn, tl.zeros.fn):
            patches.callback(interpreter._patch_lang(function).restore)
        patch(triton.JITFunction, "__call__", _call_interpreted)
        # Triton 3.6's `__index__` calls int() on an array of shape [1], which newer versions of NumPy refuse.
        patch(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        patch(builder, "create_masked_load", _bounds_checked(builder.create_masked_load, arrays, mask_argument=0))
        patch(builder, "create_masked_store", _bounds_checked(builder.create_masked_store, outputs, mask_argument=1))
        # Triton would test each integer operation for overflow, which is slow, and then ignore the result.
        patch(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

        grid = (*launch.grid, 1, 1)[:3]
        builder.set_grid_dim(*grid)
        for index in np.ndindex(grid):
            builder.set_grid_idx(*index)
            launch.kernel(*map(_pointer, arrays), launch.constants)
    return tuple(array.astype(output.dtype) for array, output in zip(outputs, launch.outputs, strict=True))


def _compute_dtype(dtype: Any) -> np.dtype:
    """Replaces bfloat16 by float32, because the interpreter would multiply bfloat16's bit patterns as integers."""
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


def _call_interpreted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a `triton.jit` function in the form into which the interpreter rewrites it."""
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)


def _pointer(array: np.ndarray) -> tl.tensor:
    """Returns a Triton pointer to the first element of `array`."""
    pointer_type = tl.pointer_type(getattr(tl, array.dtype.name))
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), pointer_type), pointer_type)


def _bounds_checked(access: Callable[..., Any], arrays: list[np.ndarray], mask_argument: int) -> Callable[..., Any]:
    """Wraps a load or a store so that it raises IndexError unless its unmasked addresses lie in one of `arrays`.

    `mask_argument` is the index of the mask among the arguments that follow the pointers.
    """
    bounds = [np.lib.array_utils.byte_bounds(array) for array in arrays]

    def checked(pointers: Any, *args: Any) -> Any:
        addresses = pointers.data[args[mask_argument].data.astype(bool)]
        if addresses.size and not any(low <= addresses.min() and addresses.max() < high for low, high in bounds):
            raise IndexError("a Triton kernel reads or writes outside its arrays")
        return access(pointers, *args)

    return checked
