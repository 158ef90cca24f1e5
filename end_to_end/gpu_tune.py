"""Times the Triton kernels' block sizes on this GPU, and prints the best as a value for `model.tiles`.

python -m end_to_end.gpu_tune [--preset=llama3.1-8b] [--kernels flash flash_dq …] [--tokens=8192] [--seconds=60]

From the table's sizes it halves or doubles one number at a time, for as long as that is faster. On a CPU it runs in the
interpreter, which shows only that the script works.
"""

import argparse
import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshlm.errors import UserError
from meshlm.kernels import flash_triton, grouped_triton, paged, paged_triton
from meshlm.kernels.gpu import TILES, Gpu, Tile, read_tiles
from meshlm.kernels.mask import forest_mask
from meshlm.kernels.options import AttentionOptions
from meshlm.kernels.quant_formats import Format, encode
from meshlm.kernels.quant_matmul import quantized_matmul
from meshlm.layers.architecture import Architecture
from meshlm.weights.sources import open_preset

from .gpu_checks import own_gpu, random, seconds

Work = tuple[Callable[..., Any], list[Any]]  # a function of the GPU and of the arrays, and those
bf16 = functools.partial(random, jnp.bfloat16)


def flash(kernel: str, arch: Architecture, tokens: int) -> Work:
    """The backward pass's other kernel is dead code, which the compiler drops."""

    def run(gpu: Gpu, q: Any, k: Any, v: Any, lse: Any) -> Any:
        mask = forest_mask(jnp.arange(tokens)[None], jnp.full((1, tokens), tokens))
        inputs = q, k, v, mask, None, AttentionOptions("triton", arch.scale, arch.attention_cap, gpu=gpu)
        if kernel == "flash":
            return flash_triton.forward(*inputs)
        return flash_triton.backward(*inputs, q, lse, q)[kernel == "flash_dkv"]

    heads = arch.num_heads, arch.num_kv_heads, arch.num_kv_heads
    return run, [*bf16(*((1, tokens, n, arch.head_dim) for n in heads)), jnp.full((1, heads[0], tokens), 10.0)]


def paged_attention(kernel: str, arch: Architecture, tokens: int) -> Work:
    """Each sequence holds `tokens`. Sixteen decode, or one adds its last quarter."""
    sequences, count = (16, 1) if kernel == "paged_decode" else (1, tokens // 4)
    table = np.arange(1, 1 + sequences * -(-tokens // 16)).reshape(sequences, -1)
    like = paged.cache_like(1, table.size + 1, 16, arch.num_kv_heads, arch.head_dim, "bfloat16", "gpu")

    def run(gpu: Gpu, q: Any, cache: Any) -> Any:
        options = AttentionOptions("triton", arch.scale, arch.attention_cap, gpu=gpu)
        starts, lengths = count * jnp.arange(sequences + 1), jnp.full(sequences, tokens)
        heads = arch.num_heads // arch.num_kv_heads, arch.head_dim, options
        plan = paged.plan(starts, lengths, jnp.array(table), len(q), 16, "triton", heads)
        return paged_triton.attend(q, cache, cache.dtype, 0, arch.num_kv_heads, plan.reads, options, None, None)

    return run, bf16((sequences * count, arch.num_heads, arch.head_dim), like.shape)


def grouped(kernel: str, arch: Architecture, tokens: int) -> Work:
    experts, size = (arch.experts.count, arch.experts.size) if arch.experts else (8, arch.mlp_size)
    sizes = jnp.full(experts, 2 * tokens // experts)
    if kernel == "grouped":
        arrays = bf16((2 * tokens, arch.hidden_size), (experts, size, arch.hidden_size))
        return lambda gpu, x, weight: grouped_triton.product(x, weight, sizes, True, gpu), arrays
    arrays = bf16((2 * tokens, size), (2 * tokens, arch.hidden_size))
    return lambda gpu, a, b: grouped_triton.outer(a, b, sizes, gpu), arrays


def quantized(_: str, arch: Architecture, tokens: int) -> Work:
    """With 32 matrices, which together do not fit the L2 cache."""
    format, (x, weight) = Format("int8"), bf16((16, arch.hidden_size), (arch.mlp_size, arch.hidden_size))

    def run(gpu: Gpu, x: Any, matrices: Any) -> Any:
        return [quantized_matmul(x, parts, x.dtype, format, gpu) for parts in matrices]

    return run, [x, [encode(weight + number, format) for number in range(min(32, tokens // 16))]]


WORKS = {"flash": flash, "paged": paged_attention, "grouped": grouped, "quantized": quantized}


def neighbours(kernel: str, tile: Tile) -> Iterator[Tile]:
    for field, size in tile._asdict().items():
        for other in (size - 1, size + 1) if field == "stages" else (size // 2, 2 * size):
            if not (field == "k" and "flash" in kernel):
                try:
                    yield read_tiles({kernel: tile._replace(**{field: other})})[0][1]
                except UserError:
                    continue


def tune(kernel: str, gpu: Gpu, arch: Architecture, tokens: int, deadline: float) -> Tile:
    function, arrays = WORKS[kernel.partition("_")[0]](kernel, arch, tokens)
    times: dict[Tile, float] = {}

    def measure(tile: Tile) -> None:
        try:
            times[tile] = seconds(functools.partial(function, Gpu(gpu.architecture, ((kernel, tile),))), *arrays)
            print(f"{kernel} {tuple(tile)}: {times[tile] * 1e3:.3f} ms", flush=True)
        except Exception as error:  # too much shared memory, as a rule; compilers and drivers raise many kinds
            if not times:
                raise
            times[tile] = math.inf
            print(f"{kernel} {tuple(tile)}: {' '.join(str(error).split())[:100]}", flush=True)

    measure(best := gpu.tile(kernel, arch.head_dim * (kernel[:5] in ("flash", "paged"))))
    while untried := [tile for tile in neighbours(kernel, best) if tile not in times]:
        measure(untried[0])
        best = untried[0] if times[untried[0]] < 0.98 * times[best] else best  # less than that is noise
        if time.monotonic() > deadline:
            break
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="llama3.1-8b", help="the model whose sizes are used")
    parser.add_argument("--kernels", nargs="+", choices=TILES["sm_90"], default=list(TILES["sm_90"]))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--seconds", type=float, default=60, help="for each kernel")
    options = parser.parse_args()
    gpu, arch = own_gpu(), open_preset(options.preset).arch
    best = {name: tune(name, gpu, arch, options.tokens, time.monotonic() + options.seconds) for name in options.kernels}
    print(f"For {options.preset} on {jax.devices()[0].device_kind}:\n--config.model.tiles='{json.dumps(best)}'")


if __name__ == "__main__":
    main()
