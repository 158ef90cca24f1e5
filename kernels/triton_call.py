"""Calls a Triton kernel from JAX: through jax-triton on a GPU, or in Triton's interpreter on the host.

A kernel takes its input arrays, its output arrays, and then `C`, one frozen dataclass with all that is fixed at compile
time. There are no scalar arguments, because different versions of jax-triton give them different types.
"""

import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

import jax

from .gpu import INTERPRETER, Gpu
from .triton_launch import KernelLaunch


def call_triton(gpu: Gpu, launch: KernelLaunch, *inputs: jax.Array) -> Sequence[jax.Array]:
    """Launches a kernel on `inputs`, and returns the arrays that `launch.outputs` describes."""
    run = _interpreted if gpu.architecture == INTERPRETER else functools.partial(_compiled, gpu)
    # Pipeline parallelism vmaps over its stages, so the call needs a batching rule.
    return jax.custom_batching.sequential_vmap(functools.partial(run, launch))(*inputs)


def _interpreted(launch: KernelLaunch, *inputs: jax.Array) -> Sequence[jax.Array]:
    from .triton_interpreter import interpret

    return jax.pure_callback(functools.partial(interpret, launch), launch.outputs, *inputs)


def _compiled(gpu: Gpu, launch: KernelLaunch, *inputs: jax.Array) -> Sequence[jax.Array]:
    triton_call, outputs_keyword = _jax_triton()
    return triton_call(
        *inputs,
        kernel=launch.kernel,
        grid=launch.grid,
        name=launch.kernel.__name__,
        num_warps=launch.tile.warps,
        num_stages=launch.tile.stages,
        compute_capability=gpu.compute_capability,  # with this, lowering needs no GPU
        C=launch.constants,
        **{outputs_keyword: launch.outputs},
    )


def choose_assembler() -> None:
    """Makes Triton use its ordinary assembler for Blackwell too, unless the user has chosen one.

    Triton writes the newest PTX that its assembler knows. But it is JAX's assembler that assembles the PTX, and that
    may be as old as CUDA 12.9.
    """
    import triton

    os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)


@functools.cache
def _jax_triton() -> tuple[Any, str]:
    """Patches jax-triton, and returns its `triton_call` with the name of that function's argument for the outputs."""
    from jax._src.interpreters import partial_eval
    from jax_triton import triton_lib

    # Version 0.4.1's dead-code rule fails under jit on JAX 0.12. JAX's default rule is right for these kernels, which
    # have no side effects.
    partial_eval.dce_rules.pop(triton_lib.triton_kernel_call_p, None)
    choose_assembler()
    amd_backend = getattr(triton_lib.hb, "HIPBackend", None)
    if amd_backend:  # it reads the field "num_ctas", which jax-triton does not fill
        make_llir = amd_backend.make_llir

        def make_llir_with_num_ctas(source: Any, metadata: dict[str, Any], options: Any) -> Any:
            metadata.setdefault("num_ctas", options.num_ctas)
            return make_llir(source, metadata, options)

        amd_backend.make_llir = staticmethod(make_llir_with_num_ctas)
    parameters = inspect.signature(triton_lib.triton_call).parameters
    return triton_lib.triton_call, "out_type" if "out_type" in parameters else "out_shape"
