"""Computes checksums of a checkpoint's arrays, since the store does not check values itself.

An array is cut into a grid of tiles, and each tile has the sum of its values' bit patterns, modulo 2³². The tiles are
the chunks that the store reads anyway, so a host verifies its own shards without reading anything else. The sums of
all tiles add up to the same total on any grid, so a checkpoint can be verified on another mesh than it was saved on.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from .. import hosts

Shape = tuple[int, ...]
ITEM_MODULUS = 2**48  # checkpoints of version 0.1 have only one sum for each item, modulo this


@dataclasses.dataclass(frozen=True)
class TileSums:
    """The sum of each tile of one array."""

    tile: Shape  # the last tile along an axis may be cut short
    sums: np.ndarray  # uint32, with one axis for each of the array's

    @property
    def total(self) -> int:
        return int(self.sums.sum(dtype=np.uint32))

    def to_json(self) -> dict[str, Any]:
        return {"tile": self.tile, "grid": self.sums.shape, "sums": self.sums.astype(">u4").tobytes().hex()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(tuple(fields["tile"]), np.frombuffer(bytes.fromhex(fields["sums"]), ">u4").reshape(fields["grid"]))


def bit_sum(values: np.ndarray, dtype: type[np.unsignedinteger] = np.uint32) -> int:
    """Returns the sum of the values' bit patterns, which wraps around in `dtype`."""
    return int(values.view(f"u{values.itemsize}").sum(dtype=dtype))


def tile_sums(arrays: Mapping[str, jax.Array], tiles: Mapping[str, Shape]) -> dict[str, TileSums]:
    """Returns each array's sums, computed on its devices. All hosts must call it, and all get every sum.

    An array's tile must divide its shards, so that only the sums cross between devices.
    """

    def compute(group: Mapping[str, jax.Array]) -> dict[str, np.ndarray]:
        plans = tuple((tiles[name], _replicated(array)) for name, array in group.items())
        return dict(zip(group, jax.device_get(_sum_tiles(list(group.values()), plans)), strict=True))

    offloaded = [name for name, array in arrays.items() if array.sharding.memory_kind == "pinned_host"]
    sums = compute({name: array for name, array in arrays.items() if name not in offloaded})
    for name in offloaded:  # one at a time, as the devices have no room for them all
        sums |= compute({name: jax.device_put(arrays[name], arrays[name].sharding.with_memory_kind("device"))})
    return {name: TileSums(tiles[name], sums[name]) for name in arrays}


def item_sum(tree: Any) -> int:
    """Returns the one sum that checkpoints of version 0.1 have for a whole item. All hosts must call it."""
    shards = (shard for array in jax.tree.leaves(tree) for shard in array.addressable_shards if shard.replica_id == 0)
    on_this_host = sum(bit_sum(np.asarray(shard.data), np.uint64) for shard in shards)
    return sum(hosts.gather(on_this_host)) % ITEM_MODULUS


def _replicated(array: jax.Array) -> NamedSharding | None:
    return NamedSharding(array.sharding.mesh, PartitionSpec()) if isinstance(array.sharding, NamedSharding) else None


@functools.partial(jax.jit, static_argnums=1)
def _sum_tiles(arrays: list[jax.Array], plans: tuple[tuple[Shape, NamedSharding | None], ...]) -> list[jax.Array]:
    """Returns each array's sums. Its plan is the shape of a tile, and the sharding that the sums are to have."""
    results = []
    for array, (tile, replicated) in zip(arrays, plans, strict=True):
        bits = array if array.dtype == bool else jax.lax.bitcast_convert_type(array, f"uint{8 * array.itemsize}")
        # [rows, columns] becomes [tiles down, rows of a tile, tiles across, columns of a tile].
        split = [length for size, step in zip(array.shape, tile, strict=True) for length in (size // step, step)]
        bits = bits.reshape(split).astype(jnp.uint32)
        # The even and odd bits are summed apart because XLA fuses a reduction of two operands with the cast before it.
        # For a plain sum, its CPU back end first copies every array, which is ten times slower and doubles the memory.
        even, odd = jax.lax.reduce(
            (bits & np.uint32(0x55555555), bits & np.uint32(0xAAAAAAAA)),
            (np.uint32(0), np.uint32(0)),
            lambda left, right: (left[0] + right[0], left[1] + right[1]),
            tuple(range(1, len(split), 2)),
        )
        sums = even + odd
        results.append(jax.lax.with_sharding_constraint(sums, replicated) if replicated else sums)
    return results
