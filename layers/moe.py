"""Mixture of experts (arXiv 1701.06538) that drops no token: sorted by expert, then a grouped matmul (2211.15841)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from ..kernels.exchange import Exchange
from . import noise
from .architecture import Architecture, Experts
from .context import Context
from .dense import Dense, cast, matmul
from .mlp import ACTIVATIONS, MLP
from .parameters import stack
from .weight import MatmulOptions, axes_of


class Routing(NamedTuple):
    """The router's decisions, for the losses that keep it in order. The decoder adds a leading axis of layers."""

    logits: jax.Array  # float32 [batch, tokens, experts]
    chosen: jax.Array  # int32 [batch, tokens, active]


class MoE(nnx.Module):
    def __init__(self, arch: Architecture, experts: Experts):
        self.arch, self.settings = arch, experts
        self.router = Dense(arch.hidden_size, experts.count, ("embed", None), arch.init_std)
        self.experts = stack(MLP(arch, experts.size), experts.count, "experts")
        self.shared = MLP(arch, experts.shared_size) if experts.shared_size else None
        self.shared_gate = Dense(arch.hidden_size, 1, ("embed", None), arch.init_std) if experts.shared_size else None

    def __call__(self, x: jax.Array, context: Context, use: MatmulOptions) -> tuple[jax.Array, Routing]:
        x = noise.jitter(x, context.dropout.router_jitter, use)  # as in transformers, the experts get it too
        logits = self.router(x, use._replace(dtype=jnp.float32))
        probabilities, rows = jax.nn.softmax(logits), context.layout.spec(x.shape, ("batch",))
        # For a top-k of its own, the partitioner would gather every device's tokens.
        choose = context.layout.per_device(lambda each: jax.lax.top_k(each, self.settings.active)[1], rows, rows)
        chosen = choose(jax.lax.stop_gradient(probabilities))
        share = jnp.take_along_axis(probabilities, chosen, -1, mode="promise_in_bounds")
        if self.settings.normalize:
            share /= jnp.linalg.norm(share, self.settings.normalize, axis=-1, keepdims=True)
        y = self._mix(x, share, chosen, context, use)
        if self.shared is not None and self.shared_gate is not None:
            y += jax.nn.sigmoid(self.shared_gate(x, use)) * self.shared(x, context, use)
        return y, Routing(logits, chosen)

    def _mix(
        self, x: jax.Array, share: jax.Array, chosen: jax.Array, context: Context, use: MatmulOptions
    ) -> jax.Array:
        """Σ share × expert(x) over each token's chosen experts. Each device sorts its own tokens."""
        layout, active, owners = context.layout, self.settings.active, context.layout.shards("experts")
        split_over = layout.spec((self.settings.size,), ("mlp",))[0]  # these each hold a part of every expert's units

        def local(x: Any, share: Any, chosen: Any, tag: Any, layer: Any, gate: Any, up: Any, down: Any) -> jax.Array:
            order = jnp.argsort(chosen.ravel())
            sizes = jnp.bincount(chosen.ravel(), length=self.settings.count)
            rows, tags = jax.tree.map(lambda each: each.reshape(len(order) // active, -1)[order // active], (x, tag))
            if owners > 1:
                exchange = Exchange.plan(
                    sizes, layout.mesh_axes("experts"), "cpu" if layout.on_cpu else layout.platform
                )
                most = owners * len(order) // active * min(active, len(exchange.sizes))  # if all choose ours
                (rows, tags), sizes = jax.tree.map(lambda each: exchange.send(each, most), (rows, tags)), exchange.sizes
            grouped = use._replace(layout=None, tag=None if tag is None else tags[:, 0], sizes=sizes, layer=layer)

            def apply(rows: jax.Array, weight: Any, first_column: Any = 0) -> jax.Array:
                return checkpoint_name(matmul(rows, weight, grouped._replace(first_column=first_column)), "dense")

            units = ACTIVATIONS[self.arch.activation](apply(rows, gate)) * apply(rows, up)
            outputs = apply(units, down, jax.lax.axis_index(split_over) * units.shape[1] if split_over else 0)
            if owners > 1:
                outputs = exchange.send_back(outputs, len(order))
            outputs = outputs.at[jnp.argsort(order)].get(unique_indices=True)
            y = jnp.sum(outputs.reshape(*share.shape, -1) * share[..., None], -2).astype(x.dtype)
            return jax.lax.psum(y, split_over) if split_over else y

        def gathered(dense: Dense | None) -> tuple[Any, Any]:
            """JAX 0.12 cannot add a gradient in place straight through shard_map, so this comes before it."""
            assert dense is not None
            axes = tuple(None if axis == "embed" else axis for axis in ("experts", *dense.axes))
            weight, all_axes = axes_of(dense.weight.get_value(), axes)
            arrays, structure = jax.tree.flatten(weight)
            pairs = list(zip(arrays, all_axes, strict=True))
            return (
                jax.tree.unflatten(structure, [layout.constrain(cast(array, x.dtype), *each) for array, each in pairs]),
                jax.tree.unflatten(structure, [layout.spec(array.shape, each) for array, each in pairs]),
            )

        weights, specs = zip(*map(gathered, (self.experts.gate, self.experts.up, self.experts.down)), strict=True)
        rows = layout.spec(x.shape, ("batch",))
        mix = layout.per_device(local, (rows, rows, rows, rows, jax.P(), *specs), rows)
        return mix(x, share, chosen, use.tag, jnp.asarray(use.layer), *weights)
