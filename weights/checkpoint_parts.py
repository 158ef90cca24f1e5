"""Reads and writes a checkpoint's arrays in parts, through the store beneath Orbax."""

import contextlib
import itertools
import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorstore

from .. import hosts, storage
from . import checkpoints
from .checkpoints import Checkpoints, Damaged, make_record, read_record, recorded_sums, stacked_axes
from .checksums import ITEM_MODULUS, Shape, TileSums, bit_sum
from .hub import write_json
from .mapping import Index

CHUNKS_AT_ONCE = 4


class CheckpointWeights:
    """The `Weights` of one checkpoint. Orbax reads whole arrays, so this opens its store directly to read parts.

    Whatever is read has been verified against the checkpoint's sums.
    """

    def __init__(self, folder: Path, step: int):
        record = read_record(folder, step)  # refuses a newer format
        self._sums = recorded_sums(record, "params")
        self._unverified_sum: int | None = record.get("checksums", {}).get("params")
        self._folder = storage.absolute(folder) / "checkpoints" / str(step)
        self._context = tensorstore.Context()
        self._arrays: dict[str, tensorstore.TensorStore] = {}

    def dtype(self, name: str) -> np.dtype:
        return self._open(name).dtype.numpy_dtype

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        self.verify_item_sum()
        array, sums = self._open(name), self._sums.get(name)
        wanted, tile = array[index].domain, sums.tile if sums else _chunk_shape(array)
        result = np.empty(wanted.shape, dtype)

        def copy(at: Shape) -> None:
            bounds = _bounds(at, tile, array.shape)
            values = self._values(array[bounds])
            if sums and bit_sum(values) != sums.sums[at]:
                raise Damaged(self._folder, f"the checksum of {name} is wrong")
            source, target = [], []
            for bound, first, last in zip(bounds, wanted.inclusive_min, wanted.exclusive_max, strict=True):
                start, stop = max(bound.start, first), min(bound.stop, last)
                source.append(slice(start - bound.start, stop - bound.start))
                target.append(slice(start - first, stop - first))
            result[tuple(target)] = values[tuple(source)]

        _in_parallel(copy, _tiles_in(wanted, tile))
        return result

    def verify_item_sum(self, on_all_hosts: bool = False) -> None:
        """Reads an older checkpoint through once, since it has only one sum for all of its weights.

        With `on_all_hosts`, every host must call it, and each reads a share.
        """
        if self._unverified_sum is None:
            return
        try:
            keys = tensorstore.KvStore.open(_spec(self._folder / "params", "")["kvstore"]).result().list().result()
        except ValueError as error:
            raise Damaged(self._folder, error) from error
        arrays = [
            self._open(key.decode().removesuffix("/.zarray")) for key in sorted(keys) if key.endswith(b"/.zarray")
        ]
        chunks = [
            array[_bounds(at, _chunk_shape(array), array.shape)]
            for array in arrays
            for at in _tiles_in(array.domain, _chunk_shape(array))
        ]
        own = chunks[hosts.index() :: hosts.count()] if on_all_hosts else chunks
        total = sum(_in_parallel(lambda chunk: bit_sum(self._values(chunk), np.uint64), own))
        if (sum(hosts.gather(total)) if on_all_hosts else total) % ITEM_MODULUS != self._unverified_sum:
            raise Damaged(self._folder, "the checksum of params is wrong")
        self._unverified_sum = None

    def _values(self, part: tensorstore.TensorStore) -> np.ndarray:
        try:
            return part.read().result()
        except ValueError as error:
            raise Damaged(self._folder, error) from error

    def _open(self, name: str) -> tensorstore.TensorStore:
        if name not in self._arrays:
            spec = _spec(self._folder / "params", name) | {"fill_missing_data_reads": False}  # else they read as zeros
            try:
                self._arrays[name] = tensorstore.open(spec, read=True, context=self._context).result()
            except ValueError as error:
                raise Damaged(self._folder, error) from error
        return self._arrays[name]


class CheckpointWriter:
    """Writes `checkpoints/0/params` a matrix at a time, where Orbax would need each array whole."""

    def __init__(self, folder: Path, names: Iterable[str]):
        def describe() -> None:
            with contextlib.closing(Checkpoints(folder)) as saver:
                saver.save(0, params={name: np.zeros(1) for name in names})

        # Orbax's own files name the arrays and leave shapes and dtypes to the store. So it saves stand-ins, and their
        # store is replaced. A signal does not interrupt a thread, so no write outlives the caller's clean-up.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(describe).result()
        self._folder = folder.resolve() / "checkpoints" / "0" / "params"
        (self._folder / "manifest.ocdbt").unlink()
        for path in filter(Path.is_dir, list(self._folder.iterdir())):
            shutil.rmtree(path)
        self._context = tensorstore.Context()
        self._sums: dict[str, TileSums] = {}

    def write(self, likes: Mapping[str, Any], read: Callable[[Index], Mapping[str, np.ndarray]]) -> None:
        """Arrays with the same stacked axes, by name. `read` is asked for one index of those axes at a time."""
        with ThreadPoolExecutor(1) as pool:
            arrays = {name: pool.submit(self._create, name, like).result() for name, like in likes.items()}
        for name, array in arrays.items():
            tile = _chunk_shape(array)
            grid = [math.ceil(size / step) for size, step in zip(array.shape, tile, strict=True)]
            self._sums[name] = TileSums(tile, np.zeros(grid, np.uint32))
        shape = next(iter(likes.values())).shape
        for at in np.ndindex(shape[: len(stacked_axes(len(shape)))]):
            index = tuple(slice(each, each + 1) for each in at)
            for name, values in read(index).items():
                _store(arrays[name], index, values, self._sums[name])
                del values  # before the next is read
        write_json(self._folder.parent / "record" / "metadata", make_record({}, {"params": self._sums}))

    def _create(self, name: str, like: Any) -> tensorstore.TensorStore:
        stacked = len(stacked_axes(len(like.shape)))
        chunk = [1] * stacked + list(like.shape[stacked:])
        while math.prod(chunk) * like.dtype.itemsize > checkpoints.CHUNK_BYTES:
            chunk[chunk.index(max(chunk))] = math.ceil(max(chunk) / 2)
        spec: dict[str, Any] = _spec(self._folder, name) | {
            "metadata": {"chunks": chunk, "compressor": None},  # weights hardly compress
            "store_data_equal_to_fill_value": True,  # readers take an absent chunk for damage
        }
        spec["kvstore"]["config"] = {"max_decoded_node_bytes": 1 << 16}  # every write copies a node of the index
        return tensorstore.open(spec, create=True, shape=like.shape, dtype=like.dtype, context=self._context).result()


def _store(array: tensorstore.TensorStore, index: Index, values: np.ndarray, sums: TileSums) -> None:
    """Writes the matrix at `index` of the stacked axes, and fills in the sums of its chunks."""

    def write(at: Shape) -> None:
        bounds = _bounds(at, sums.tile, array.shape)
        chunk = values[(slice(None),) * len(index) + bounds[len(index) :]].astype(array.dtype.numpy_dtype, copy=False)
        sums.sums[at] = bit_sum(chunk)
        array[bounds].write(chunk).result()

    _in_parallel(write, _tiles_in(array[index].domain, sums.tile))


def _spec(folder: Path, name: str) -> dict[str, Any]:
    store = {"driver": "ocdbt", "base": storage.kvstore(folder), "path": name}
    return {"driver": "zarr", "kvstore": store}


def _chunk_shape(array: tensorstore.TensorStore) -> Shape:
    return cast(Shape, array.chunk_layout.read_chunk.shape)  # a zarr array always has one


def _tiles_in(domain: tensorstore.IndexDomain, tile: Shape) -> Iterable[Shape]:
    """Returns the grid positions of the tiles that overlap `domain`."""
    axes = zip(domain.inclusive_min, domain.exclusive_max, tile, strict=True)
    return itertools.product(*(range(start // step, math.ceil(stop / step)) for start, stop, step in axes))


def _bounds(at: Shape, tile: Shape, shape: Shape) -> Index:
    """Returns the part of an array of `shape` that the tile at the grid position `at` covers."""
    axes = zip(at, tile, shape, strict=True)
    return tuple(slice(number * step, min((number + 1) * step, size)) for number, step, size in axes)


def _in_parallel(act: Callable[[Any], Any], chunks: Iterable[Any]) -> list[Any]:
    """Calls `act` on a few chunks at a time. Given a whole array, the store would buffer all of them at once."""
    with ThreadPoolExecutor(CHUNKS_AT_ONCE) as pool:
        return list(pool.map(act, chunks))
