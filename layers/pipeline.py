"""A pipeline over the `stage` axis (GPipe, arXiv 1811.06965), written as one program for all stages (arXiv 2105.04663).

Each stage holds consecutive layers. At every tick all stages work, each on a different row, and hand their result to
the next stage. With R rows and S stages there are R + S − 1 ticks, and the idle share is (S − 1) / (R + S − 1).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .context import Context


def pipeline(
    run_stage: Callable[[Any, jax.Array, Any], tuple[jax.Array, Any]],
    layers: Any,
    x: jax.Array,
    row_inputs: Any,
    context: Context,
) -> tuple[jax.Array, Any]:
    """Returns the same as `run_stage(layers, x, row_inputs)`, but divides the layers among the stages.

    Args:
        run_stage: Runs any number of layers on any number of rows. It returns the new x, and a pytree of results
            [layers, batch, ...], such as the routers' decisions.
        layers: A pytree of arrays [layers, ...].
        x: The hidden states, [batch, tokens, hidden].
        row_inputs: A pytree of arrays [batch, ...], which every layer reads.
        context: Its `pipeline_rows` is R. The batch has that many rows for each of its shards.
    """
    layout, rows = context.layout, context.pipeline_rows
    stages = layout.shards("layers")
    stage_index = jnp.arange(stages)

    def rows_first(array: jax.Array) -> jax.Array:
        """[batch, ...] -> [rows, shards, ...]. No data moves, because a shard's rows are neighbours in the batch."""
        return layout.constrain(array.reshape(-1, rows, *array.shape[1:]).swapaxes(0, 1), None, "batch")

    x, row_inputs = jax.tree.map(rows_first, (x, row_inputs))
    layers = jax.tree.map(lambda array: array.reshape(stages, -1, *array.shape[1:]), layers)
    run_all_stages = jax.vmap(run_stage, spmd_axis_name=layout.mesh_axes("layers"))

    def tick(outputs: jax.Array, time: jax.Array) -> tuple[jax.Array, Any]:
        """`outputs` is [stages, shards, tokens, hidden], from the tick before."""
        row = jnp.clip(time - stage_index, 0, rows - 1)  # an idle stage repeats a row, and its result is dropped
        inputs = jnp.where(stage_index[:, None, None, None] == 0, x[row[0]], jnp.roll(outputs, 1, axis=0))
        stage_row_inputs = jax.tree.map(lambda array: layout.constrain(array[row], "layers", "batch"), row_inputs)
        outputs, results = run_all_stages(layers, layout.constrain(inputs, "layers", "batch"), stage_row_inputs)
        outputs = layout.constrain(outputs, "layers", "batch")
        return outputs, (outputs, results)

    zeros = jnp.zeros((stages, *x.shape[1:]), x.dtype)
    _, (outputs, results) = jax.lax.scan(tick, zeros, jnp.arange(rows + stages - 1))

    def busy_ticks(ticks: jax.Array, stage: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(ticks, stage, rows)

    def collect(array: jax.Array) -> jax.Array:
        """[ticks, stages, layers of a stage, shards, ...] -> [layers, batch, ...]"""
        busy = jax.vmap(busy_ticks, in_axes=(1, 0))(array, stage_index)
        return jnp.moveaxis(busy, 1, 3).reshape(stages * array.shape[2], -1, *array.shape[4:])

    # A masked sum picks the last stage's outputs. An index would make the partitioner gather those of every stage.
    is_last = stage_index[:, None, None, None] == stages - 1
    y = jnp.where(is_last, outputs[stages - 1 :], 0).sum(axis=1).swapaxes(0, 1)  # [shards, rows, tokens, hidden]
    return layout.constrain(y.reshape(-1, *y.shape[2:]), "batch"), jax.tree.map(collect, results)
