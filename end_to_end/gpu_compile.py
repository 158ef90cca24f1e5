"""Compiles every Triton kernel for real GPUs at Llama-8B's sizes, and lowers whole steps for CUDA. It needs no GPU.

python -m end_to_end.gpu_compile [--targets sm_90 gfx942] [--all] [--steps]

It fails if a kernel needs more shared memory than the chip has, or does without its matrix instructions.
"""

import argparse
import dataclasses
import functools
import inspect
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from meshlm.configs.loading import load_config
from meshlm.kernels import paged, triton_call
from meshlm.kernels.attention import AttentionOptions, attention
from meshlm.kernels.gpu import Gpu
from meshlm.kernels.grouped import grouped_matmul
from meshlm.kernels.quant_formats import Format, encode
from meshlm.kernels.quant_matmul import quantized_matmul
from meshlm.serving.engine.config import EngineConfig
from meshlm.serving.engine.request import Sampling
from meshlm.serving.engine.sampler import slot_of
from meshlm.serving.engine.sizing import size_engine
from meshlm.sharding import make_layout
from meshlm.training.models import Models
from meshlm.training.objective import make_objective
from meshlm.training.program_builder import build_program
from meshlm.weights.sources import open_preset

# The bytes of shared memory that one program may have, and a pattern for the chip's matrix instructions.
TARGETS = {
    "sm_80": (163 * 1024, r"mma\.sync"),
    "sm_89": (99 * 1024, r"mma\.sync"),
    "sm_90": (227 * 1024, r"wgmma|mma\.sync"),
    "sm_100": (227 * 1024, r"tcgen05\.mma|mma\.sync"),
    "gfx942": (64 * 1024, r"v_mfma"),
}
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32", "int8": "i8"}


class Compiled(NamedTuple):
    kernel: str
    shared: int
    instruction: str
    registers: int
    spilled: int  # bytes a thread


def _like(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _with_gradients(function: Callable[..., jax.Array], *arrays: Any) -> Any:
    value, pull = jax.vjp(function, *arrays)
    return pull(value)


def _flash(gpu: Gpu, dim: int = 128, length: int = 8192, dtype: str = "bfloat16", extras: bool = False) -> None:
    options = AttentionOptions("triton", dim**-0.5, 50.0 if extras else None, gpu=gpu)
    more: dict[str, Any] = {"window": 4096, "slopes": jnp.ones(32)} if extras else {}
    rows = jnp.zeros((1, length), jnp.int32)
    attend = functools.partial(attention, position=rows, reach=rows, options=options, **more)
    jax.eval_shape(
        functools.partial(_with_gradients, attend), *(_like(1, length, n, dim, dtype=dtype) for n in (32, 8, 8))
    )


def _paged(gpu: Gpu, cache_dtype: str = "bfloat16", dim: int = 128) -> None:
    def step(cache: Any, table: Any, q: Any, k: Any, v: Any) -> Any:
        options = AttentionOptions("triton", dim**-0.5, gpu=gpu)
        plan = paged.plan(jnp.zeros(257, int), table[:, 0], table, 2048, 16, "triton", (4, dim, options))
        return paged.attend(q, k, v, cache, 0, plan, options, cache_dtype=cache_dtype)

    cache = paged.cache_like(32, 20_000, 16, 8, dim, cache_dtype, "gpu")
    jax.eval_shape(step, cache, _like(256, 8192, dtype=jnp.int32), *(_like(2048, n, dim) for n in (32, 8, 8)))


def _grouped(gpu: Gpu, rows: int = 16384) -> None:
    product = functools.partial(grouped_matmul, sizes=jnp.zeros(8, int), platform=gpu)
    jax.eval_shape(functools.partial(_with_gradients, product), _like(rows, 4096), _like(8, 14336, 4096))


def _quantized(gpu: Gpu, kind: str, rows: int = 16) -> None:
    format = Format(kind)
    jax.eval_shape(
        lambda x, weight: inspect.unwrap(quantized_matmul)(x, encode(weight, format), x.dtype, format, gpu),
        *(_like(rows, 4096), _like(14336, 4096)),
    )


CASES: dict[str, Callable[[Gpu], None]] = {
    "flash": _flash,
    "paged": _paged,
    "paged, int8": functools.partial(_paged, cache_dtype="int8"),
    "grouped": _grouped,
    **{kind: functools.partial(_quantized, kind=kind) for kind in ("int8", "nf4")},
}
MORE_CASES: dict[str, Callable[[Gpu], None]] = {
    **{f"flash, heads of {dim}": functools.partial(_flash, dim=dim) for dim in (64, 256)},
    "flash, float16, heads of 80, length 1000, window, ALiBi, cap": lambda gpu: _flash(gpu, 80, 1000, "float16", True),
    "paged, fp8, heads of 256": functools.partial(_paged, cache_dtype="float8_e4m3fn", dim=256),
    "grouped, 32 rows": functools.partial(_grouped, rows=32),
    **{f"{kind}, 256 rows": functools.partial(_quantized, kind=kind, rows=256) for kind in ("int4", "int6", "fp8")},
}


def compile_case(case: Callable[[Gpu], None], gpu: Gpu) -> Iterator[Compiled]:
    """The kernels that `case` launches, with the very constants that it gives them."""
    triton_call.choose_assembler()
    launches = {}

    def record(_: Gpu, launch: triton_call.Launch, *inputs: Any) -> Any:
        launches[launch] = [each.dtype.name for each in (*inputs, *launch.outputs)]
        return [jnp.zeros(each.shape, each.dtype) for each in launch.outputs]

    with mock.patch.object(triton_call, "_compiled", record):
        case(gpu)
    kind, _, number = gpu.architecture.partition("_")
    target = GPUTarget("cuda", int(number), 32) if kind == "sm" else GPUTarget("hip", gpu.architecture, 64)
    for launch, dtypes in launches.items():
        signature = dict(
            zip(launch.kernel.arg_names, [*(f"*{_TYPES[each]}" for each in dtypes), "constexpr"], strict=True)
        )
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(dtypes))}  # as jax-triton promises
        source = ASTSource(launch.kernel, signature, {"C": launch.constants}, aligned)
        built = triton.compile(
            source, target, {"num_warps": launch.tile.warps, "num_stages": launch.tile.stages, "enable_fp_fusion": True}
        )
        text = built.asm["ptx" if kind == "sm" else "amdgcn"]
        instruction = re.search(TARGETS[gpu.architecture][1], text)
        usage = _usage(built.asm["cubin"]) if kind == "sm" else text
        patterns = (r"REG:(\d+)", r"STACK:(\d+)") if kind == "sm" else (r"\.vgpr_count: +(\d+)", r"ScratchSize: (\d+)")
        registers, spilled = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
        yield Compiled(built.name, built.metadata.shared, instruction[0] if instruction else "", registers, spilled)


def _usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)


def lower_steps(architecture: str = "sm_90") -> dict[str, int]:
    """Lowers Llama-8B's DPO step and serving step over eight devices, and counts each one's calls of Triton kernels."""

    def layout(mesh: Any) -> Any:  # virtual CPU devices stand in for the GPUs
        return dataclasses.replace(make_layout(mesh, jax.devices()[:8]), platform="gpu", architecture=architecture)

    def lower(function: Any, *arguments: Any) -> Any:
        return function.trace(*arguments).lower(lowering_platforms=("cuda" if "sm" in architecture else "rocm",))

    config, source = load_config("llama8b_dpo"), open_preset("llama3.1-8b")
    program = build_program(config, layout(config.mesh.to_dict()), Models(make_objective(config), source, source))
    batch = program.batch_format.abstract_microbatch()
    lowered = {
        "accumulate": lower(program.accumulate, *program.accumulate_arguments(batch)),
        "update": lower(program.update, *program.update_arguments()),
    }
    programs, weights, longest = size_engine(
        EngineConfig.of(config), source.arch, 128256, layout({"tensor": 8}), 60 * 10**9
    )
    whole = programs.context.layout.sharding()

    def like(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=whole)

    ends = {name: each for name, each in weights.items() if not name.startswith("blocks.")}
    layer = {
        name: each.update(shape=each.shape[1:], sharding=each.sharding.update(spec=jax.P(*each.sharding.spec[1:])))
        for name, each in weights.items()
        if name not in ends
    }
    stacks = [{name.removeprefix("blocks.0."): each for name, each in layer.items()}] * len(programs.groups[0])
    slots = jax.tree.map(lambda one: like(257, *one.shape, dtype=one.dtype), slot_of(Sampling(), [], 0, longest))
    lowered["begin"] = lower(programs.begin, ends, slots.history, like(programs.packed_size(2048, longest)), 2048)
    lowered["layers"] = lower(programs.layers, programs.cache_like, stacks, like(), *lowered["begin"].out_info, True)
    lowered["draw"] = lower(programs.draw, slots, ends, like(64, 4096, dtype=jnp.bfloat16), like(5, 64))
    return {name: len(re.findall(r"custom_call @\w*triton", each.as_text())) for name, each in lowered.items()}


def lower_for_both_makers() -> bool:
    """Whether the steps call the kernels, in PTX that CUDA 12.9 can assemble. AMD's driver is stood in for."""
    from jax_triton import triton_lib
    from triton.backends.nvidia.compiler import CUDABackend

    versions, make_ptx = set(), CUDABackend.make_ptx

    def noting(*arguments: Any) -> str:
        versions.add(float(re.findall(r"\.version (\S+)", ptx := make_ptx(*arguments))[0]))
        return ptx

    driver: dict[str, Any] = {"get_arch_details": lambda _: "gfx942:sramecc+", "get_compute_capability": lambda _: 94}
    with mock.patch.object(CUDABackend, "make_ptx", noting):
        calls = {"CUDA": lower_steps("sm_90")}
    with mock.patch.multiple(triton_lib.triton_kernel_call_lib, create=True, **driver):
        calls["ROCm"] = lower_steps("gfx942")
    print(f"Lowered on JAX {jax.__version__}, in PTX {max(versions)}. Calls of Triton kernels: {calls}")
    return max(versions) <= 8.8 and all(each["accumulate"] and each["layers"] for each in calls.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", nargs="*", choices=TARGETS, default=["sm_80", "sm_90", "sm_100", "gfx942"])
    parser.add_argument("--all", action="store_true", help="other head sizes, formats and options too")
    parser.add_argument("--only", default="", help="the cases whose names have this")
    parser.add_argument("--steps", action="store_true", help="lower the steps, which needs JAX's CUDA plug-in")
    options, failed = parser.parse_args(), False
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print("| GPU | Case | Kernel | Shared memory, KiB | Instruction | Registers | Spilled bytes |\n" + "|---" * 7 + "|")
    for target in options.targets:
        for name, case in (CASES | MORE_CASES if options.all else CASES).items():
            for each in compile_case(case, Gpu(target)) if options.only in name else ():
                limit = TARGETS[target][0]
                cells = f"{each.shared / 1024:.0f} of {limit // 1024} | {each.instruction or 'NONE'} | {each.registers}"
                print(f"| {target} | {name} | {each.kernel} | {cells} | {each.spilled} |", flush=True)
                failed |= each.shared > limit or not each.instruction
    if options.steps:
        failed |= not lower_for_both_makers()
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
