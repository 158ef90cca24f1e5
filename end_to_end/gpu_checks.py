"""Each Triton kernel, through the function that training or serving calls, against plain JAX in float32.

python -m end_to_end.gpu_checks [--check_seconds=120]

The tests run these in the interpreter, and `gpu_smoke` on a GPU. Each returns its largest error, as a share of the
largest expected value.
"""

import argparse
import dataclasses
import functools
import re
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshlm.inputs.examples import TokenSequence
from meshlm.inputs.packing import Packer, Rows, Shape
from meshlm.kernels import paged
from meshlm.kernels.attention import AttentionOptions, attention
from meshlm.kernels.gpu import INTERPRETER, Gpu
from meshlm.kernels.grouped import grouped_matmul
from meshlm.kernels.quant_formats import Format, decode, encode
from meshlm.kernels.quant_matmul import quantized_matmul
from meshlm.kernels.triton_check import TOLERANCE, error_with_gradients, largest_error
from meshlm.runtime import pass_over_absent_tpus
from meshlm.sharding import make_layout

from . import results
from .results import Check, Result

CHECK_SECONDS = 120.0


def random(dtype: Any, *shapes: tuple[int, ...]) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))) for shape in shapes]


def preference_rows(rows: int, length: int, prompt: int, answer: int) -> Rows:
    """Pairs of up to these lengths, packed as DPO packs them, with some padding at the end."""
    rng, packer, found = np.random.default_rng(0), Packer(1, length), []
    for _ in range(rows):
        pairs: list[Any] = []
        room = length - 1
        while room > 8:
            sizes = [min(int(rng.integers(most // 3, most + 1)), room // 3) for most in (prompt, answer, answer)]
            shared, *answers = (rng.integers(2**30, size=size, dtype=np.int32) for size in sizes)
            wholes = [np.concatenate([shared, each, each[:1]]) for each in answers]
            pairs.append(tuple(TokenSequence(each, np.arange(len(each)) >= len(shared)) for each in wholes))
            room -= sum(sizes)
        found.append(packer.pack(pairs)[0].padded(Shape(length, length, 2 * length)))
    return jax.tree.map(lambda *each: np.concatenate(each), *found)


def seconds(function: Any, *arrays: Any) -> float:
    """Of one compiled call, from calls that are queued one behind the other for a fifth of a second or more."""
    compiled, repeats, arrays = jax.jit(function), 1, jax.device_put(arrays)
    jax.block_until_ready(compiled(*arrays))
    while True:
        start = time.perf_counter()
        for _ in range(repeats):
            result = compiled(*arrays)
        jax.block_until_ready(result)
        if (spent := time.perf_counter() - start) > 0.2:
            return spent / repeats
        repeats *= 4


def _slopes(heads: int) -> np.ndarray:
    return np.geomspace(0.25, 0.004, heads, dtype=np.float32)


def flash(
    gpu: Gpu,
    dtype: str,
    length: int,
    heads: tuple[int, int] = (4, 2),
    dim: int = 64,
    causal: bool = False,
    window: int | None = None,
    alibi: bool = False,
    cap: float | None = None,
    kernel: str = "triton",
) -> float:
    rows = preference_rows(2, length, length // 2, length // 3)
    if causal:
        rows = rows._replace(
            place=None, position=np.tile(np.arange(length), (2, 1)), reach=np.full((2, length), length)
        )
    extras: dict[str, Any] = {"window": window, "slopes": _slopes(heads[0]) if alibi else None, "place": rows.place}
    options = AttentionOptions(kernel, dim**-0.5, cap, interpret=gpu.architecture == INTERPRETER, gpu=gpu)
    ours, plain = (
        functools.partial(attention, position=rows.position, reach=rows.reach, options=each, **extras)
        for each in (options, dataclasses.replace(options, kernel="reference"))
    )
    return error_with_gradients(ours, plain, *random(dtype, *((2, length, n, dim) for n in (*heads, *heads[::-1]))))


def paged_attention(
    gpu: Gpu,
    dtype: str,
    sequences: tuple[tuple[int, int], ...],  # each one's new tokens, and its length with them
    heads: tuple[int, int] = (4, 2),
    dim: int = 64,
    cache_dtype: str = "",
    window: int | None = None,
    alibi: bool = False,
    cap: float | None = None,
    page_size: int = 16,
) -> float:
    """The pages are shuffled, all beyond a sequence's end is NaN, and the step has a spare sequence and tokens."""
    stored, width = jnp.dtype(cache_dtype or dtype), -(-max(length for _, length in sequences) // page_size)
    table = 1 + np.random.default_rng(0).permutation((len(sequences) + 1) * width).reshape(-1, width)
    like = paged.cache_like(2, table.size + 1, page_size, heads[1], dim, stored, jax.default_backend())
    cache = jax.lax.bitcast_convert_type(jnp.full(like.shape, -1, f"int{8 * like.dtype.itemsize}"), like.dtype)
    extras: dict[str, Any] = {"cache_dtype": stored, "window": window, "slopes": _slopes(heads[0]) if alibi else None}

    def step(kernel: str, cache: jax.Array, counts: list[int], lengths: list[int], wide: bool = False) -> Any:
        options, tokens = AttentionOptions(kernel, dim**-0.5, cap, gpu=gpu), sum(counts) + 3

        def run(cache: jax.Array, *arrays: jax.Array) -> Any:
            starts, shape = np.cumsum([0, *counts, 0]), (heads[0] // heads[1], dim, options)
            plan = paged.plan(starts, np.array([*lengths, 0]), table, tokens, page_size, kernel, shape)  # type: ignore[arg-type]
            return paged.attend(*arrays, cache, 1, plan, options, **extras)  # type: ignore[call-arg,arg-type]

        arrays = random(dtype, *((tokens, n, dim) for n in (*heads, heads[1])))
        with jax.default_matmul_precision("highest" if wide else "default"):
            return jax.jit(run)(cache, *(each.astype(jnp.float32) if wide else each for each in arrays))

    counts, lengths = map(list, zip(*sequences, strict=True))
    before = [length - count for count, length in sequences]
    _, cache = step("reference", cache, before, before)
    return largest_error(step("triton", cache, counts, lengths)[0], step("reference", cache, counts, lengths, True)[0])


def grouped(gpu: Gpu, dtype: str, sizes: tuple[int, ...], inputs: int, outputs: int) -> float:
    """Five more rows belong to no group."""
    rows = sum(sizes) + 5
    member = jax.nn.one_hot(np.repeat(np.arange(len(sizes) + 1), [*sizes, 5]), len(sizes))
    return error_with_gradients(
        lambda x, weight: grouped_matmul(x, weight, jnp.array(sizes), gpu),
        lambda x, weight: jnp.einsum("me,mk,enk->mn", member, x, weight),
        *random(dtype, (rows, inputs), (len(sizes), outputs, inputs), (rows, outputs)),
    )


def quantized(gpu: Gpu, dtype: str, format: Format, rows: int, inputs: int, outputs: int) -> float:
    parts = encode(random("float32", (outputs, inputs))[0], format)
    return error_with_gradients(
        lambda x: quantized_matmul(x, parts, dtype, format, gpu),
        lambda x: x @ decode(parts, format),
        *random(dtype, (rows, inputs), (rows, outputs)),
    )


def own_gpu() -> Gpu:
    """This machine's, or on a CPU the interpreter."""
    pass_over_absent_tpus()
    return Gpu(make_layout({}, jax.local_devices()[:1]).architecture or INTERPRETER)


def all_checks(gpu: Gpu) -> list[Check]:
    """Returns the checks for `gpu`. Those of features that a job has to ask for are optional."""
    toy = gpu.architecture == INTERPRETER
    n, ragged = (3, ((1, 70), (20, 30))) if toy else (128, ((1, 5000), (700, 900), (1, 1), (3, 20), (200, 200)))
    cases: dict[str, Any] = {
        "flash, causal": functools.partial(flash, length=16 * n, dim=128, causal=True),
        "paged": functools.partial(paged_attention, sequences=ragged, heads=(8, 2), dim=128),
        "grouped": functools.partial(grouped, sizes=(5 * n, 0, 1, 3 * n + 7), inputs=8 * n, outputs=9 * n),
        "int8": functools.partial(quantized, format=Format("int8"), rows=3, inputs=64 * n, outputs=8 * n),
    }
    if not toy:
        cases |= {f"flash, heads of {dim}": functools.partial(flash, length=1000, dim=dim) for dim in (64, 80, 96, 256)}
        cases["flash, window, ALiBi, cap"] = functools.partial(flash, length=1024, window=300, alibi=True, cap=5.0)
        cases["paged, window, ALiBi, cap"] = functools.partial(cases["paged"], dim=80, window=300, alibi=True, cap=5.0)
        for kind in ("int8", "float8_e4m3fn"):
            cases[f"paged, {kind}"] = functools.partial(cases["paged"], cache_dtype=kind)
        for kind in ("int6", "int4", "nf4", "fp8"):
            cases[kind] = functools.partial(cases["int8"], format=Format(kind), rows=100)
    if gpu.architecture.startswith("sm"):
        for causal in (True, False):
            cases[f"cuDNN, {causal=}"] = functools.partial(flash, length=1024, causal=causal, kernel="cudnn")

    def judge(name: str, dtype: str) -> tuple[bool, str]:
        found = cases[name](gpu, dtype)
        return found < TOLERANCE[dtype], f"off by {found:.1e} of {TOLERANCE[dtype]:.0e} on {gpu.architecture}"

    runs = [(name, "bfloat16") for name in cases] + [(name, "float16") for name in list(cases)[: 0 if toy else 4]]
    return [
        Check(
            name=f"{name}, in {dtype}",
            run=functools.partial(judge, name, dtype),
            optional=dtype == "float16" or bool(re.search(r"cuDNN|int\d|nf4|fp8|float8", name)),
        )
        for name, dtype in runs
    ]


def run_all(seconds: float, environment: dict[str, str] | None = None) -> list[Result]:
    """Runs every check in a process apart, so the caller need not own the GPU."""
    return results.supervise([sys.executable, "-m", "end_to_end.gpu_checks"], seconds, environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check_seconds", type=float, default=CHECK_SECONDS, help="the deadline of one check")
    parser.add_argument("--first", type=int, help=argparse.SUPPRESS)  # makes this the worker of `supervise`
    options = parser.parse_args()
    if options.first is not None:
        results.work(all_checks(own_gpu()), options.first)
        return
    found = run_all(options.check_seconds)
    print(f"\n{results.table(found)}")
    sys.exit(any(not each.passed and not each.optional for each in found))


if __name__ == "__main__":
    main()
