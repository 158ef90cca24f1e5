"""The losses that keep a mixture of experts' router in order.

    balance   experts × Σ_e (share of choices that go to e) × (mean probability of e); 1 when even (arXiv 2101.03961)
    z         the mean of logsumexp(logits)²                                                       (arXiv 2202.08906)

Both are taken per sequence and layer, over the tokens before the sequence's last target. Taken over a microbatch, as is
usual, they would depend on how the step was packed.
"""

import jax
import jax.numpy as jnp

from ..inputs.packing import Rows
from ..layers.moe import Routing
from .objective import Mean, Means


def router_means(routing: Routing, rows: Rows, weights: jax.Array) -> Means:
    """`weights` [sequences] gives each sequence's part in the step's loss."""
    experts, active = routing.logits.shape[-1], routing.chosen.shape[-1]

    def members(rows: Rows) -> jax.Array:
        """[sequences, tokens]: a sequence's tokens are those that its last one attends."""
        last = jax.ops.segment_max(rows.slot_index[rows.target_slot], rows.target_sequence, len(weights))[:, None]
        return (jnp.arange(len(rows.reach)) <= last) & (last < rows.reach)

    member = jax.vmap(members)(rows).astype(jnp.float32)
    length = member.sum((0, 2))

    def per_sequence(values: jax.Array) -> jax.Array:
        """[layers, rows, tokens, n] -> the means [layers, sequences, n]"""
        return jnp.einsum("rst,lrtn->lsn", member, values, precision="highest") / jnp.maximum(length, 1)[:, None]

    chosen = per_sequence(jax.nn.one_hot(routing.chosen, experts).sum(-2)) * (experts / active)
    balance = jnp.sum(chosen * per_sequence(jax.nn.softmax(routing.logits)), -1).mean(0)
    z = per_sequence(jax.nn.logsumexp(routing.logits, -1, keepdims=True) ** 2).mean((0, 2))
    return {
        "balance_loss": Mean(jnp.sum(weights * balance), weights.sum()),
        "router_z_loss": Mean(jnp.sum(weights * z), weights.sum()),
        "expert_load": Mean(jnp.sum(chosen * length[:, None], 1), length.sum()),  # [layers, experts]; 1 is even
    }
