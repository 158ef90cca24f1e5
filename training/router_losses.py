"""The losses that keep a mixture of experts' router in order.

    balance   experts × Σ_e (share of choices that go to e) × (mean probability of e); 1 when even (arXiv 2101.03961)
    z         the mean of logsumexp(logits)²                                                       (arXiv 2202.08906)

Both are taken per sequence and layer, over the tokens before the sequence's last target. Taken over a microbatch, as is
usual, they would depend on how the step was packed.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ..inputs.packing import Rows
from ..layers.moe import Routing
from .means import Mean, Means


def router_means(routing: Routing, rows: Rows, same_row: np.ndarray, weights: jax.Array) -> Means:
    """`weights` [sequences] gives each sequence's part in the step's loss, and `same_row` each piece's row."""
    experts, active = routing.logits.shape[-1], routing.chosen.shape[-1]

    def predictors(piece: Rows) -> jax.Array:
        """[sequences, tokens]"""
        marks = jnp.zeros((len(weights) + 1, len(piece.reach)), bool)  # padding, numbered -1, marks the extra line
        return marks.at[piece.target_sequence, piece.slot_index[piece.target_slot]].set(True)[:-1]

    # A sequence's tokens are those that its last one attends, and those of its earlier documents.
    predicts, place = jax.vmap(predictors)(rows), rows.place[:, None]
    last = jax.ops.segment_max(jnp.where(predicts, place, -1).max(-1), same_row, len(same_row))[same_row][..., None]
    member = (predicts | ((place <= last) & (last < rows.reach[:, None]))).astype(jnp.float32)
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
