"""The grouped matmul against a formula for each row, and Megablox through the real TPU compiler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshlm.kernels.grouped import grouped_matmul
from meshlm.planning.topologies import find_topology

ROWS = 203
SIZES = {
    "ragged": [17, 41, 52, 60, 33],
    "empty groups": [0, 130, 0, 73, 0],
    "first takes all": [203, 0, 0, 0, 0],
    "last takes all": [0, 0, 0, 0, 203],
    "unused rows": [1, 64, 0, 24, 49],
    "no rows used": [0, 0, 0, 0, 0],
}


def operands(sizes, rows=ROWS, n=20, k=12, dtype=jnp.float32):
    """x, weight, sizes and d_out. Unused rows hold NaN, which must reach nothing."""
    rng = np.random.default_rng(0)
    x, weight, d_out = (rng.normal(size=shape).astype(dtype) for shape in [(rows, k), (len(sizes), n, k), (rows, n)])
    x[sum(sizes) :] = d_out[sum(sizes) :] = np.nan
    return x, weight, np.asarray(sizes, np.int32), d_out


def row_by_row(x, weight, sizes, d_out):
    x, weight, d_out = (array.astype(np.float64) for array in (x, weight, d_out))
    out, d_x, d_weight = np.zeros_like(d_out), np.zeros_like(x), np.zeros_like(weight)
    for row, group in enumerate(np.repeat(np.arange(len(sizes)), sizes)):
        out[row], d_x[row] = weight[group] @ x[row], d_out[row] @ weight[group]
        d_weight[group] += np.outer(d_out[row], x[row])
    return out, d_x, d_weight


@functools.partial(jax.jit, static_argnames="platform")
def with_gradients(x, weight, sizes, d_out, platform="cpu"):
    out, vjp = jax.vjp(lambda x, weight: grouped_matmul(x, weight, sizes, platform), x, weight)
    return out, *vjp(d_out)


def check(inputs, function=with_gradients):
    dtype = inputs[0].dtype
    for actual, expected in zip(function(*inputs), row_by_row(*inputs), strict=True):
        assert actual.dtype == dtype
        # Sums are kept in float32, so a narrower type costs one rounding.
        np.testing.assert_allclose(
            np.asarray(actual, np.float64), expected, rtol=float(jnp.finfo(dtype).eps), atol=1e-4
        )


@pytest.mark.parametrize("case", SIZES)
def test_values_and_gradients(case):
    check(operands(SIZES[case]))


def test_every_size_of_a_group():
    for size in range(ROWS - 2):
        check(operands([3, size, 0, (ROWS - 3 - size) // 2, (ROWS - 2 - size) // 2]))


@pytest.mark.parametrize("sizes", [[], [0, 1, 0, 0, 0, 1]])
def test_fewer_rows_than_groups(sizes):
    check(operands([0, *sizes], rows=sum(sizes)))


@pytest.mark.parametrize(("dtype", "platform"), [(jnp.bfloat16, "cpu"), (jnp.float16, "tpu")])
def test_narrow_types(dtype, platform):
    check(operands(SIZES["empty groups"], dtype=dtype), functools.partial(with_gradients, platform=platform))


def test_under_shard_map_scan_and_checkpoint_with_gradients_added_into_a_ref():
    mesh = Mesh(jax.devices()[:1], ("expert",))
    split = PartitionSpec("expert")  # JAX 0.12 adds a gradient into a ref only if the spec names every mesh axis
    matmul = functools.partial(grouped_matmul, platform="cpu")
    layer = jax.checkpoint(jax.shard_map(matmul, mesh=mesh, in_specs=split, out_specs=split, check_vma=False))

    @jax.jit
    def function(x, weight, sizes, d_out):
        def layers(x, stack):
            return jax.lax.scan(lambda _, weight: (None, layer(x, weight, sizes)), None, stack)[1][0]

        out, vjp = jax.vjp(layers, x, weight[None])
        d_x, d_stack = jax.new_ref(jnp.zeros_like(x)), jax.new_ref(jnp.ones_like(weight[None]))
        vjp.with_refs(d_x, d_stack)(d_out)
        return out, d_x[...], d_stack[0] - 1

    check(operands(SIZES["unused rows"]), function)


@pytest.mark.parametrize("case", SIZES)
def test_megablox_in_the_interpreter(case):
    with pltpu.force_tpu_interpret_mode():
        check(operands(SIZES[case]), functools.partial(with_gradients, platform="tpu"))


def test_megablox_with_tiles_that_overhang_both_axes_of_the_weight():
    with pltpu.force_tpu_interpret_mode():
        check(operands([2, 0, 3], rows=6, n=520, k=530), functools.partial(with_gradients, platform="tpu"))


TARGETS = {  # slice, M, E, N, K, dtype
    "mixtral-8x7b": ("v5e-4", 8192, 8, 14336, 4096, jnp.bfloat16),  # the largest tiles in the smallest VMEM
    "qwen3-30b-a3b": ("v6e-4", 32768, 128, 768, 2048, jnp.bfloat16),
    "qwen3-30b-a3b, one token": ("v5e-4", 8, 128, 2048, 768, jnp.bfloat16),
    "ragged, float32": ("v6e-4", 203, 5, 1100, 12, jnp.float32),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", TARGETS)
@pytest.mark.optimized
@pytest.mark.tpu_compiler
def test_megablox_compiles(case):
    chips, m, e, n, k, dtype = TARGETS[case]
    chip = NamedSharding(Mesh(find_topology(chips).devices()[:1], ("chip",)), PartitionSpec())
    array = functools.partial(jax.ShapeDtypeStruct, sharding=chip)
    inputs = array((m, k), dtype), array((e, n, k), dtype), array((e,), jnp.int32), array((m, n), dtype)
    with jax.default_matmul_precision("highest"):
        compiled = with_gradients.lower(*inputs, platform="tpu").compile()
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 3
