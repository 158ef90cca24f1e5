"""Paged attention against a formula in NumPy, and through the real TPU compiler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshlm.errors import UserError
from meshlm.kernels import paged
from meshlm.kernels.options import AttentionOptions
from meshlm.training.topologies import find_slice

quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
KERNELS = ("reference", "blockwise", "flash")
LAYER = 1


def formula(q, k, v, options, window, slopes):
    """One sequence, whose last positions are the queries."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    logits = options.scale * np.einsum("qhd,khd->hqk", q, k)
    if options.soft_cap:
        logits = options.soft_cap * np.tanh(logits / options.soft_cap)
    if slopes is not None:
        logits -= slopes[:, None, None] * distance
    logits = np.where((distance >= 0) & (distance < (window or len(k))), logits, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def check(
    kernel,
    sequences,  # (queries, length) of each
    tokens,
    heads=(4, 2),
    head_dim=16,
    page_size=8,
    dtype=jnp.float32,
    cache_dtype=None,
    platform="cpu",
    window=None,
    features=False,  # a soft cap and ALiBi
    shared=0,  # pages that the second sequence takes from the first
    poisoned=None,  # a sequence whose own values are NaN
    block_k=32,
    shards=1,
):
    """Runs one step on shuffled pages, in a cache that is NaN wherever no token has been written."""
    rng = np.random.default_rng(0)
    cache_dtype = cache_dtype or dtype
    interpret = pltpu.InterpretParams() if shards == 1 else True
    options = AttentionOptions(kernel, head_dim**-0.5, 2.0 if features else None, 16, block_k, interpret)
    slopes = rng.uniform(0, 0.2, heads[0]).astype(np.float32) if features else None

    def normal(*shape, dtype):
        return rng.normal(size=shape).astype(dtype).astype(np.float32)

    counts, lengths = np.array([*sequences, (0, 0), (0, 0)][:tokens], np.int32).T
    starts = np.append(0, counts.cumsum()).astype(np.int32)
    needed = -(-lengths // page_size)
    free = iter(1 + rng.permutation(needed.sum()))
    table = np.zeros((len(counts), needed.max() + 1), np.int32)
    for row, n in zip(table, needed, strict=True):
        row[:n] = [next(free) for _ in range(n)]
    history = [normal(n, heads[1], 2, head_dim, dtype=cache_dtype) for n in lengths]
    if shared:
        table[1, :shared], history[1][: shared * page_size] = table[0, :shared], history[0][: shared * page_size]
    if poisoned is not None:
        history[poisoned][:] = np.nan

    like = paged.cache_like(2, needed.sum() + 1, page_size, heads[1], head_dim, cache_dtype, platform)

    def cache_holding(lengths):
        cache = np.full(like.shape, np.nan, cache_dtype)
        rows = cache[LAYER].reshape(*like.shape[1:3], heads[1], 2, -1)
        for s, n in enumerate(lengths):
            at = np.arange(shared * page_size if s == 1 else 0, n)
            padding = [(0, 0)] * 3 + [(0, rows.shape[-1] - head_dim)]
            rows[table[s, at // page_size], at % page_size] = np.pad(history[s][at], padding)
        return cache.view(like.dtype)

    q = normal(tokens, heads[0], head_dim, dtype=dtype)
    new = np.full((tokens, heads[1], 2, head_dim), np.nan, dtype)
    new[: starts[-1]] = np.concatenate([x[len(x) - n :] for x, n in zip(history, counts, strict=True)])

    def step(q, k, v, cache, slopes, layer, window, *batch):
        plan = paged.plan(*batch, tokens, page_size, kernel)
        return paged.attend(q, k, v, cache, layer, plan, options, cache_dtype=cache_dtype, window=window, slopes=slopes)

    if shards > 1:
        by_head, stored = PartitionSpec(None, "tensor"), PartitionSpec(*[None] * paged.HEAD_AXIS, "tensor")
        specs = (*[by_head] * 3, stored, PartitionSpec("tensor"), *[PartitionSpec()] * 5)
        mesh = Mesh(jax.devices()[:shards], ("tensor",))
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=(by_head, stored), check_vma=False)
    inputs = q.astype(dtype), new[:, :, 0], new[:, :, 1], cache_holding(lengths - counts), slopes, LAYER, window
    out, cache = jax.device_get(quick_jit(step)(*inputs, starts, lengths, table))

    assert out.dtype == dtype
    expected = np.zeros_like(q)
    for a, b, x in zip(starts, starts[1:], history[: len(sequences)], strict=False):
        expected[a:b] = formula(q[a:b], x[:, :, 0], x[:, :, 1], options, window, slopes)
    np.testing.assert_allclose(out.astype(np.float32), expected, atol=1e-5 if dtype == jnp.float32 else 3e-2)
    stored = (x[:, 1:].view(cache_dtype).astype(np.float32) for x in (cache, cache_holding(lengths)))
    np.testing.assert_array_equal(*stored)


MIXED = [(1, 70), (1, 1), (37, 45), (2, 33), (1, 32), (5, 5), (1, 9), (8, 40)]
CASES = {
    "mixed": {"sequences": MIXED, "tokens": 75, "poisoned": 4},
    "every feature": {"sequences": MIXED, "tokens": 56, "window": 11, "features": True, "heads": (6, 2)},
    "one token": {"sequences": [(1, 77)], "tokens": 1, "window": 50, "cache_dtype": jnp.bfloat16},
    "a page shared while it is written": {
        "sequences": [(20, 26), (3, 27), (1, 12)],
        "tokens": 24,
        "shared": 3,
        "heads": (3, 1),
        "head_dim": 80,
        "platform": "tpu",
        "dtype": jnp.bfloat16,
        "block_k": 0,
    },
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_matches_the_formula(kernel, case):
    check(kernel, **CASES[case])


@pytest.mark.parametrize("kernel", KERNELS[1:])
def test_heads_split_over_shards(kernel):
    check(kernel, [(1, 20), (6, 9)], 8, head_dim=64, platform="tpu", features=True, shards=2)


@pytest.mark.parametrize(("kernel", "tokens"), [("blockwise", 1), ("blockwise", 3), ("flash", 3)])
def test_a_step_of_padding_alone_gives_zeros(kernel, tokens):
    check(kernel, [], tokens)


def compile_layers(
    devices, kernel, tokens, heads, head_dim, dtype, unroll=1, features=False, table=(256, 512), page=16
):
    """Compiles a step of three layers. Returns it with the bytes of one device's cache."""
    mesh = Mesh(devices, ("tensor",))
    like = paged.cache_like(3, 8192, page, heads[1], head_dim, dtype, devices[0].platform)
    options = AttentionOptions(kernel, head_dim**-0.5, 50.0 if features else None)

    def step(q, cache, *batch):
        plan = paged.plan(*batch, tokens, page, kernel)

        def layer(carry, i):
            q, cache = carry
            k = q[:, : heads[1] // len(devices)]
            extras = {"window": 100 * (i + 1), "slopes": jnp.arange(q.shape[1]) / 8} if features else {}
            return paged.attend(q, k, -k, cache, i, plan, options, cache_dtype=dtype, **extras), None

        return jax.lax.scan(layer, (q, cache), jnp.arange(3), unroll=unroll)[0]

    sequences = min(tokens, table[0])
    arrays = [((tokens, heads[0], head_dim), dtype), (like.shape, like.dtype)]
    arrays += [(shape, jnp.int32) for shape in [(sequences + 1,), (sequences,), (sequences, table[1])]]
    specs = (PartitionSpec(None, "tensor"), PartitionSpec(*[None] * paged.HEAD_AXIS, "tensor"), *[PartitionSpec()] * 3)
    inputs = [jax.ShapeDtypeStruct(*x, sharding=NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]
    sharded = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[:2], check_vma=False)
    jit = quick_jit if devices[0].platform == "cpu" else jax.jit
    return jit(sharded, donate_argnums=1).lower(*inputs).compile(), like.size * like.dtype.itemsize // len(devices)


def assert_in_place(compiled, cache_bytes):
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes / 10  # well under one layer's share


@pytest.mark.parametrize(("tokens", "unroll"), [(1, 3), (16, 1)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_cache_is_not_copied(dtype, tokens, unroll):
    assert_in_place(*compile_layers(jax.devices()[:1], "blockwise", tokens, (9, 3), 64, dtype, unroll))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"page": 12}, "page size"), ({"dtype": jnp.float16}, "float16"), ({"head_dim": 512}, "head sizes")],
)
def test_flash_refuses_what_a_tpu_cannot_do(change, message):
    with pytest.raises(UserError, match=message):
        compile_layers(jax.devices()[:1], "flash", 8, (2, 1), **{"head_dim": 64, "dtype": jnp.bfloat16} | change)


LLAMA_8B = {"kernel": "flash", "tokens": 2048, "heads": (32, 8), "head_dim": 128, "dtype": jnp.bfloat16}
TPU_CASES = {
    "llama 8b, v5e": ("v5e", 1, {}),
    "llama 8b, v6e": ("v6e", 1, {}),
    "llama 8b, v5e-8": ("v5e", 8, {}),
    "llama 8b, v6e-8, full context": ("v6e", 8, {"table": (256, 8192), "unroll": 3}),
    "head 64, one token": ("v5e", 1, {"tokens": 1, "heads": (9, 3), "head_dim": 64, "features": True}),
    "head 80, no groups": ("v5e", 1, {"tokens": 200, "heads": (32, 32), "head_dim": 80, "page": 8}),
    "head 256, float32": ("v6e", 1, {"heads": (16, 8), "head_dim": 256, "dtype": jnp.float32, "features": True}),
    "plain JAX": ("v5e", 1, {"kernel": "blockwise", "tokens": 256}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", TPU_CASES)
def test_compiles_for_tpus_without_copying_the_cache(case):
    generation, chips, changes = TPU_CASES[case]
    settings = LLAMA_8B | changes
    compiled, cache_bytes = compile_layers(find_slice(f"{generation}-8")[1][:chips], **settings)
    assert ("tpu_custom_call" in compiled.as_text()) == (settings["kernel"] == "flash")
    assert_in_place(compiled, cache_bytes)
