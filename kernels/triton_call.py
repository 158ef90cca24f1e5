"""Calls a Triton kernel from JAX: through jax-triton on a GPU, or in Triton's interpreter on the host.

A kernel takes its input arrays, its output arrays, and then `C`, one frozen dataclass with all that is fixed at compile
time. There are no scalar arguments, since jax-triton's versions give them different types.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

import jax

from .gpu import INTERPRETER, Gpu, Tile


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    tile: Tile
    constants: Any
    outputs: tuple[jax.ShapeDtypeStruct, ...]  # what the kernel does not write of them is undefined


def call(gpu: Gpu, launch: Launch, *inputs: jax.Array) -> Sequence[jax.Array]:
    run = _interpreted if gpu.architecture == INTERPRETER else functools.partial(_compiled, gpu)
    return jax.custom_batching.sequential_vmap(functools.partial(run, launch))(*inputs)  # a pipeline maps its stages


def _interpreted(launch: Launch, *inputs: jax.Array) -> Sequence[jax.Array]:
    from .triton_interpreter import interpret

    return jax.pure_callback(functools.partial(interpret, launch), launch.outputs, *inputs)


def _compiled(gpu: Gpu, launch: Launch, *inputs: jax.Array) -> Sequence[jax.Array]:
    triton_call, outputs = _jax_triton()
    kind, _, number = gpu.architecture.partition("_")
    return triton_call(
        *inputs,
        kernel=launch.kernel,
        grid=launch.grid,
        name=launch.kernel.__name__,
        num_warps=launch.tile.warps,
        num_stages=launch.tile.stages,
        compute_capability=int(number) if kind == "sm" else None,  # given, it needs no GPU to lower
        C=launch.constants,
        **{outputs: launch.outputs},
    )


def choose_assembler() -> None:
    """Triton writes the newest PTX that its assembler knows, but JAX's own assembles it, and may be CUDA 12.9's."""
    import triton

    os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)


@functools.cache
def _jax_triton() -> tuple[Any, str]:
    """Its `triton_call`, and that function's name for the outputs."""
    from jax._src.interpreters import partial_eval
    from jax_triton import triton_lib

    # Version 0.4.1's rule fails under jit on JAX 0.12. Our kernels have no side effects, so the default one is right.
    partial_eval.dce_rules.pop(triton_lib.triton_kernel_call_p, None)
    choose_assembler()
    if amd := getattr(triton_lib.hb, "HIPBackend", None):  # it reads a field that jax-triton does not fill
        make_llir = amd.make_llir

        def with_field(source: Any, metadata: dict[str, Any], options: Any) -> Any:
            metadata.setdefault("num_ctas", options.num_ctas)
            return make_llir(source, metadata, options)

        amd.make_llir = staticmethod(with_field)
    parameters = inspect.signature(triton_lib.triton_call).parameters
    return triton_lib.triton_call, "out_type" if "out_type" in parameters else "out_shape"
