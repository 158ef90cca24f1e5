"""A mixture of experts (arXiv 1701.06538) that drops no token.

The tokens are sorted by expert, and each of the MLP's three products is one grouped matmul (arXiv 2211.15841).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from ..kernels.exchange import ExpertExchange
from ..sharding import Layout
from . import noise
from .architecture import Architecture, Experts
from .context import Context
from .dense import Dense
from .matmul import cast, matmul
from .mlp import ACTIVATIONS, MLP
from .parameters import stack
from .weight import MatmulOptions, for_experts


class Routing(NamedTuple):
    """The router's decisions, for the load-balancing loss and the z-loss. The decoder adds a first axis of layers."""

    logits: jax.Array  # float32 [batch, tokens, experts]
    chosen: jax.Array  # int32 [batch, tokens, active]: the indices of each token's experts


class MoE(nnx.Module):
    """y = Σ weight · expert(x) over each token's top-k experts. A shared expert adds σ(shared_gate(x)) · shared(x)."""

    def __init__(self, arch: Architecture, experts: Experts):
        self.arch = arch
        self.settings = experts
        self.router = Dense(arch.hidden_size, experts.count, ("embed", None), arch.init_std)
        self.experts = stack(MLP(arch, experts.size), experts.count, "experts")
        self.shared = MLP(arch, experts.shared_size) if experts.shared_size else None
        self.shared_gate = Dense(arch.hidden_size, 1, ("embed", None), arch.init_std) if experts.shared_size else None

    def __call__(self, x: jax.Array, context: Context, options: MatmulOptions) -> tuple[jax.Array, Routing]:
        """Maps x [batch, tokens, hidden] to the same shape. Also returns the router's decisions."""
        x = noise.jitter(x, context.dropout.router_jitter, options)  # as in transformers, the experts see it too
        routing, routing_weights = self._route(x, context.layout, options)
        y = self._apply_experts(x, routing_weights, routing.chosen, context.layout, options)
        if self.shared is not None and self.shared_gate is not None:
            y += jax.nn.sigmoid(self.shared_gate(x, options)) * self.shared(x, context, options)
        return y, routing

    def _route(self, x: jax.Array, layout: Layout, options: MatmulOptions) -> tuple[Routing, jax.Array]:
        """Chooses each token's experts. The second result is their weights, as float32 [batch, tokens, active]."""
        logits = self.router(x, options._replace(dtype=jnp.float32))
        probabilities = jax.nn.softmax(logits)

        def top_k(probabilities: jax.Array) -> jax.Array:
            return jax.lax.top_k(probabilities, self.settings.active)[1]

        # Outside `per_device`, the partitioner would gather every device's tokens for the top-k.
        by_batch = layout.spec(x.shape, ("batch",))
        chosen = layout.per_device(top_k, in_specs=by_batch, out_specs=by_batch)(jax.lax.stop_gradient(probabilities))
        weights = jnp.take_along_axis(probabilities, chosen, axis=-1, mode="promise_in_bounds")
        if self.settings.normalize:
            weights /= jnp.linalg.norm(weights, ord=self.settings.normalize, axis=-1, keepdims=True)
        return Routing(logits=logits, chosen=chosen), weights

    def _apply_experts(
        self, x: jax.Array, routing_weights: jax.Array, chosen: jax.Array, layout: Layout, options: MatmulOptions
    ) -> jax.Array:
        """Returns Σ weight · expert(x) as [batch, tokens, hidden], by running `_on_device` on each device's tokens."""
        projections = (self.experts.gate, self.experts.up, self.experts.down)
        weights, weight_specs = zip(*(_gather(dense, layout, x.dtype) for dense in projections), strict=True)
        by_batch = layout.spec(x.shape, ("batch",))
        on_devices = layout.per_device(
            functools.partial(self._on_device, layout, options),
            in_specs=(by_batch, by_batch, by_batch, by_batch, jax.P(), weight_specs),
            out_specs=by_batch,
        )
        token_options = {"noise_seeds": options.noise_seeds, "adapter_ids": options.adapter_ids}
        return on_devices(x, routing_weights, chosen, token_options, jnp.asarray(options.layer), weights)

    def _on_device(
        self,
        layout: Layout,
        options: MatmulOptions,
        x: jax.Array,  # [batch, tokens, hidden]
        routing_weights: jax.Array,  # [batch, tokens, active]
        chosen: jax.Array,  # [batch, tokens, active]
        token_options: dict[str, Any],  # the fields of `options` that are [batch, tokens], for this device's tokens
        layer: jax.Array,
        weights: tuple[Any, Any, Any],  # this device's experts: gate, up and down, each [experts, out, in]
    ) -> jax.Array:
        """Computes the experts for one device's tokens. A "row" is one token on its way to one of its experts."""
        active, expert_shards = self.settings.active, layout.shards("experts")
        num_tokens = chosen.size // active
        unit_axes = layout.spec((self.settings.size,), ("mlp",))[0]  # the mesh axes that split each expert's units

        # Sort the rows by expert.
        order = jnp.argsort(chosen.ravel())
        group_sizes = jnp.bincount(chosen.ravel(), length=self.settings.count)
        inputs = jax.tree.map(lambda array: array.reshape(num_tokens, -1)[order // active], (x, token_options))

        # With expert parallelism, send each row to the device that has its expert.
        if expert_shards > 1:
            platform = "cpu" if layout.on_cpu else layout.platform
            exchange = ExpertExchange.plan(group_sizes, layout.mesh_axes("experts"), platform)
            # There is room for the worst case, in which all devices' tokens choose this device's experts.
            capacity = expert_shards * num_tokens * min(active, len(exchange.sizes))
            inputs = jax.tree.map(lambda array: exchange.send(array, capacity), inputs)
            group_sizes = exchange.sizes

        rows, row_options = inputs  # [rows, hidden], and each [rows, 1]
        row_options = jax.tree.map(lambda array: array[:, 0], row_options)
        options = options._replace(layout=None, group_sizes=group_sizes, layer=layer, **row_options)

        def project(rows: jax.Array, weight: Any, first_column: Any = 0) -> jax.Array:
            return checkpoint_name(matmul(rows, weight, options._replace(first_column=first_column)), "dense")

        gate, up, down = weights
        units = ACTIVATIONS[self.arch.activation](project(rows, gate)) * project(rows, up)  # [rows, units]
        first_unit = jax.lax.axis_index(unit_axes) * units.shape[1] if unit_axes else 0
        outputs = project(units, down, first_unit)  # [rows, hidden]

        # Undo the exchange and the sort, and add up each token's rows.
        if expert_shards > 1:
            outputs = exchange.send_back(outputs, len(order))
        outputs = outputs.at[jnp.argsort(order)].get(unique_indices=True)
        outputs = outputs.reshape(*routing_weights.shape, -1)  # [batch, tokens, active, hidden]
        y = jnp.sum(outputs * routing_weights[..., None], axis=-2).astype(x.dtype)
        return jax.lax.psum(y, unit_axes) if unit_axes else y


def _gather(dense: Dense | None, layout: Layout, dtype: DTypeLike) -> tuple[Any, Any]:
    """Returns the experts' weight in `dtype`, all-gathered along its FSDP axis, and the partition specs of its arrays.

    JAX 0.12 cannot add a gradient in place straight through `shard_map`, so this happens before it.
    """
    assert dense is not None
    axes = tuple(None if axis == "embed" else axis for axis in ("experts", *dense.axes))
    weight, axes_of_arrays = for_experts(dense.weight.get_value(), axes)
    arrays, structure = jax.tree.flatten(weight)
    gathered, specs = [], []
    for array, array_axes in zip(arrays, axes_of_arrays, strict=True):
        gathered.append(layout.constrain(cast(array, dtype), *array_axes))
        specs.append(layout.spec(array.shape, array_axes))
    return jax.tree.unflatten(structure, gathered), jax.tree.unflatten(structure, specs)
