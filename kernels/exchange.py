"""Expert parallelism's all-to-all: rows go to the device that holds their expert, and come back. No row is dropped."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp


class _RaggedSlices(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`: for each device in turn, an equal number of slices of rows."""

    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array  # in the receiver's result
    recv_sizes: jax.Array


@dataclasses.dataclass(frozen=True)
class ExpertExchange:
    """Dispatches rows to their experts' devices, and brings the results back.

    Use it within shard_map, where device d of the mesh `axes` holds the d-th group of consecutive experts.
    """

    axes: tuple[str, ...]
    platform: str
    sizes: jax.Array  # [experts of this device]: how many rows each expert receives
    _dispatch: _RaggedSlices
    _combine: _RaggedSlices

    @classmethod
    def plan(cls, sizes: jax.Array, axes: tuple[str, ...], platform: str) -> "ExpertExchange":
        """Works out where every row goes. `sizes` [experts] counts this device's rows, which are sorted by expert."""
        devices = jax.lax.axis_size(axes)
        this_device = jax.lax.axis_index(axes)
        counts = jax.lax.all_gather(sizes, axes).reshape(devices, devices, -1)  # [sender, receiver, expert]

        def starts(sizes: jax.Array) -> jax.Array:
            flat = sizes.reshape(devices, -1)
            return (jnp.cumsum(flat, 1) - flat).reshape(sizes.shape)

        # Where each slice starts in its sender's rows, and in its receiver's rows, which are sorted by expert too.
        sender_offsets = starts(counts)
        receiver_offsets = starts(counts.transpose(1, 2, 0)).transpose(2, 0, 1)
        dispatch = _RaggedSlices(
            input_offsets=sender_offsets[this_device],
            send_sizes=counts[this_device],
            output_offsets=receiver_offsets[this_device],
            recv_sizes=counts[:, this_device],
        )
        combine = _RaggedSlices(
            input_offsets=receiver_offsets[:, this_device],
            send_sizes=counts[:, this_device],
            output_offsets=sender_offsets[:, this_device],
            recv_sizes=counts[this_device],
        )
        return cls(
            axes=axes,
            platform=platform,
            sizes=counts[:, this_device].sum(0),
            _dispatch=jax.tree.map(jnp.ravel, dispatch),
            _combine=jax.tree.map(jnp.ravel, combine),
        )

    def send(self, rows: jax.Array, capacity: int) -> jax.Array:
        """Returns [capacity, columns]: the rows for this device's experts, sorted by expert, and then zeros."""
        return self._move(rows, capacity, self._dispatch)

    def send_back(self, rows: jax.Array, count: int) -> jax.Array:
        """Reverses `send`, and returns [count, columns]: the results for this device's rows, in their first order."""
        return self._move(rows, count, self._combine)

    def _move(self, rows: jax.Array, count: int, slices: _RaggedSlices) -> jax.Array:
        result = jnp.zeros((count, rows.shape[1]), rows.dtype)
        if self.platform == "tpu":
            return jax.lax.ragged_all_to_all(rows, result, *slices, axis_name=self.axes)
        # Other platforms use a plain all-to-all, in which every device's share is padded to the most that it can be.
        devices = jax.lax.axis_size(self.axes)
        input_offsets = slices.input_offsets.reshape(devices, -1)
        sizes = slices.send_sizes.reshape(devices, -1)
        output_offsets = slices.output_offsets.reshape(devices, -1)
        ends = jnp.cumsum(sizes, 1)
        slot = jnp.arange(min(len(rows), count))
        slice_of_slot = jnp.sum(ends[:, None, :] <= slot[:, None], -1)  # [devices, slots]; out of range for padding

        def row_indices(offsets: jax.Array, padding: int) -> jax.Array:
            shift = jnp.take_along_axis(offsets - ends + sizes, slice_of_slot, 1, mode="clip")
            return jnp.where(slot < ends[:, -1:], slot + shift, padding)

        outgoing = rows[row_indices(input_offsets, padding=0)], row_indices(output_offsets, padding=count)
        values, destinations = jax.lax.all_to_all(outgoing, self.axes, split_axis=0, concat_axis=0)
        return result.at[destinations].add(values, mode="drop")
