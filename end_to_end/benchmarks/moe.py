"""Times the mixture-of-experts layer against running every expert on every token, in float32. Use an idle machine.

python -m end_to_end.benchmarks.moe

All variants compute the same function, and take turns in one process. The ratio is to the fastest dense variant.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from meshlm.kernels.attention import AttentionOptions
from meshlm.layers import matmul as matmuls
from meshlm.layers import parameters
from meshlm.layers.architecture import Architecture, Experts
from meshlm.layers.context import Context
from meshlm.layers.moe import MoE
from meshlm.layers.parameters import Params
from meshlm.layers.weight import MatmulOptions
from meshlm.runtime import compiler_options
from meshlm.sharding import MESH_AXES, make_layout

matmul = functools.partial(matmuls.matmul, options=MatmulOptions(jnp.float32))
Variant = Callable[[Params, jax.Array], jax.Array]


def route(params: Params, x: jax.Array, active: int) -> tuple[jax.Array, ...]:
    """Returns every expert's share of every token [tokens, experts], and the gate, up and down weights."""
    logits = matmul(x, params["router.weight"])
    top, chosen = jax.lax.top_k(logits, active)
    shares = jnp.sum(jax.nn.one_hot(chosen, logits.shape[-1]) * jax.nn.softmax(top)[..., None], -2)
    return shares, *(params[f"experts.{name}.weight"] for name in ("gate", "up", "down"))


def all_at_once(params: Params, x: jax.Array, active: int) -> jax.Array:
    shares, gate, up, down = route(params, x[0], active)
    einsum = functools.partial(jnp.einsum, precision="highest")
    units = jax.nn.silu(einsum("th,enh->ten", x[0], gate)) * einsum("th,enh->ten", x[0], up)
    return einsum("ten,ehn->th", units * shares[..., None], down)[None]


def one_by_one(params: Params, x: jax.Array, active: int) -> jax.Array:
    """Runs the experts in turn. One expert's activations fit in the CPU's cache, and those of all would not."""
    shares, *weights = route(params, x[0], active)
    return sum(
        (
            share[:, None] * matmul(jax.nn.silu(matmul(x[0], gate)) * matmul(x[0], up), down)
            for share, gate, up, down in zip(*map(jnp.unstack, (shares.T, *weights)), strict=True)
        ),
        jnp.zeros_like(x),
    )


def with_gradients(variant: Variant) -> Callable:
    return jax.value_and_grad(lambda params, x: jnp.square(variant(params, x)).sum(), (0, 1))


def median_seconds(functions: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(1 + repeats):
        for name, function in functions.items():
            start = time.perf_counter()
            jax.block_until_ready(function())
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}  # the first call compiles


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = {"tokens": 2048, "hidden": 512, "size": 1024, "experts": 16, "active": 2, "repeats": 7}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()

    arch = Architecture(
        vocab_size=1,
        hidden_size=options.hidden,
        mlp_size=options.size,
        num_layers=1,
        num_heads=1,
        num_kv_heads=1,
        head_dim=1,
        max_positions=1,
    )
    layer = MoE(arch, Experts(count=options.experts, active=options.active, size=options.size))
    layout = make_layout(dict.fromkeys(MESH_AXES, 1), jax.devices()[:1])
    context = Context(layout, jnp.dtype("float32"), AttentionOptions("reference", 1.0), "none", 0)
    params = parameters.initialize(layer, parameters.abstract(layer, layout, jnp.float32), seed=0)
    x = jax.random.normal(jax.random.key(1), (1, options.tokens, options.hidden))
    variants: dict[str, Variant] = {
        "sparse": lambda params, x: parameters.bind(layer, params)(x, context, context.matmul_options())[0],
        "dense, all at once": functools.partial(all_at_once, active=options.active),
        "dense, one by one": functools.partial(one_by_one, active=options.active),
    }

    jit = functools.partial(jax.jit, compiler_options=compiler_options(layout))
    forward = {name: functools.partial(jit(variant), params, x) for name, variant in variants.items()}
    backward = {name: functools.partial(jit(with_gradients(variant)), params, x) for name, variant in variants.items()}
    for function in forward.values():
        np.testing.assert_allclose(function(), forward["sparse"](), rtol=1e-3, atol=1e-4)
    for title, functions in {"forward": forward, "forward and backward": backward}.items():
        seconds = median_seconds(functions, options.repeats)
        print(title)
        for name, value in seconds.items():
            print(f"  {name:20}{value * 1e3:9.1f} ms")
        print(f"  {'ratio':20}{seconds.pop('sparse') / min(seconds.values()):9.3f}")


if __name__ == "__main__":
    main()
