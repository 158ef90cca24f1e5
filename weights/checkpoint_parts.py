"""Reads and writes a checkpoint's arrays in parts, through TensorStore, which Orbax stores them in."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorstore

from .. import hosts, storage
from . import checkpoints
from .checkpoints import Checkpoints, DamagedCheckpoint, make_record, read_record, recorded_sums, stacked_axes
from .checksums import ITEM_MODULUS, Shape, TileSums, bit_sum
from .json_files import write_json
from .mapping import Index, as_slices

CHUNKS_AT_ONCE = 4


class CheckpointWeights:
    """The `WeightReader` of a checkpoint. Orbax reads whole arrays, so this opens its store directly to read parts.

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
        array = self._open(name)
        sums = self._sums.get(name)
        tile = sums.tile if sums else _chunk_shape(array)
        wanted = array[index].domain
        result = np.empty(wanted.shape, dtype)

        def copy_tile(position: Shape) -> None:
            domain = _tile_domain(array, tile, position)
            values = self._values(array[domain])
            if sums and bit_sum(values) != sums.sums[position]:
                raise DamagedCheckpoint(self._folder, f"the checksum of {name} is wrong")
            overlap = domain.intersect(wanted)
            result[_index_within(wanted, overlap)] = values[_index_within(domain, overlap)]

        _in_parallel(copy_tile, _tiles_in(wanted, tile))
        return result

    def verify_item_sum(self, on_all_hosts: bool = False) -> None:
        """Reads a checkpoint of version 0.1 through once, since it has only one sum for all of its weights.

        With `on_all_hosts`, every host must call it, and each reads a share.
        """
        if self._unverified_sum is None:
            return
        try:
            keys = tensorstore.KvStore.open(_spec(self._folder / "params", "")["kvstore"]).result().list().result()
        except ValueError as error:
            raise DamagedCheckpoint(self._folder, error) from error
        chunks = []
        for key in sorted(key.decode() for key in keys if key.endswith(b"/.zarray")):
            array = self._open(key.removesuffix("/.zarray"))
            tile = _chunk_shape(array)
            chunks += [array[_tile_domain(array, tile, position)] for position in _tiles_in(array.domain, tile)]
        if on_all_hosts:
            chunks = chunks[hosts.index() :: hosts.count()]
        total = sum(_in_parallel(lambda chunk: bit_sum(self._values(chunk), np.uint64), chunks))
        if on_all_hosts:
            total = sum(hosts.gather(total))
        if total % ITEM_MODULUS != self._unverified_sum:
            raise DamagedCheckpoint(self._folder, "the checksum of params is wrong")
        self._unverified_sum = None

    def _values(self, part: tensorstore.TensorStore) -> np.ndarray:
        try:
            return part.read().result()
        except ValueError as error:
            raise DamagedCheckpoint(self._folder, error) from error

    def _open(self, name: str) -> tensorstore.TensorStore:
        if name not in self._arrays:
            spec = _spec(self._folder / "params", name) | {"fill_missing_data_reads": False}  # else they read as zeros
            try:
                self._arrays[name] = tensorstore.open(spec, read=True, context=self._context).result()
            except ValueError as error:
                raise DamagedCheckpoint(self._folder, error) from error
        return self._arrays[name]


class CheckpointWriter:
    """Writes `checkpoints/0/params` a matrix at a time, where Orbax would need each array whole."""

    def __init__(self, folder: Path, names: Iterable[str]):
        # A signal does not interrupt a thread, so no write outlives the caller's clean-up.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_write_orbax_metadata, folder, names).result()
        self._folder = folder.resolve() / "checkpoints" / "0" / "params"
        self._context = tensorstore.Context()
        self._sums: dict[str, TileSums] = {}

    def write(self, abstract_arrays: Mapping[str, Any], read: Callable[[Index], Mapping[str, np.ndarray]]) -> None:
        """Writes arrays that have the same stacked axes, such as the parts of a quantized weight.

        `read` is called for one index of those axes at a time, and returns that part of each array by name.
        """
        with ThreadPoolExecutor(1) as pool:
            arrays = {name: pool.submit(self._create, name, array).result() for name, array in abstract_arrays.items()}
        for name, array in arrays.items():
            tile = _chunk_shape(array)
            grid = [math.ceil(size / step) for size, step in zip(array.shape, tile, strict=True)]
            self._sums[name] = TileSums(tile, np.zeros(grid, np.uint32))
        shape = next(iter(abstract_arrays.values())).shape
        for stack_index in np.ndindex(shape[: len(stacked_axes(len(shape)))]):
            index = as_slices(stack_index)
            for name, values in read(index).items():
                _write_matrix(arrays[name], index, values, self._sums[name])
                del values  # before the next is read
        write_json(self._folder.parent / "record" / "metadata", make_record({}, {"params": self._sums}))

    def _create(self, name: str, abstract: Any) -> tensorstore.TensorStore:
        stacked = len(stacked_axes(len(abstract.shape)))
        chunk = [1] * stacked + list(abstract.shape[stacked:])
        while math.prod(chunk) * abstract.dtype.itemsize > checkpoints.CHUNK_BYTES:
            chunk[chunk.index(max(chunk))] = math.ceil(max(chunk) / 2)
        spec: dict[str, Any] = _spec(self._folder, name) | {
            "metadata": {"chunks": chunk, "compressor": None},  # weights hardly compress
            "store_data_equal_to_fill_value": True,  # readers take an absent chunk for damage
        }
        spec["kvstore"]["config"] = {"max_decoded_node_bytes": 1 << 16}  # every write copies a node of the index
        opening = tensorstore.open(spec, create=True, shape=abstract.shape, dtype=abstract.dtype, context=self._context)
        return opening.result()


def _write_orbax_metadata(folder: Path, names: Iterable[str]) -> None:
    """Writes all files of a checkpoint of the arrays `names`, except for the store that holds their values.

    Orbax's own files name the arrays, and leave shapes and dtypes to the store. So Orbax saves placeholders. It does so
    in another folder, because after a failure its writes may still go on while the caller removes `folder`.
    """
    with tempfile.TemporaryDirectory(prefix="meshlm-", ignore_cleanup_errors=True) as scratch:
        with contextlib.closing(Checkpoints(Path(scratch))) as saver:
            saver.save(0, params={name: np.zeros(1) for name in names})
        for pattern in ("checkpoints/0/*", "checkpoints/0/*/*"):  # the store is its manifest, and deeper folders
            for file in Path(scratch).glob(pattern):
                if file.is_file() and file.name != "manifest.ocdbt":
                    storage.copy_file(file, folder / file.relative_to(scratch))


def _write_matrix(array: tensorstore.TensorStore, index: Index, values: np.ndarray, sums: TileSums) -> None:
    """Writes the matrix at `index` of the stacked axes, and fills in the sums of its chunks."""
    matrix = array[index].domain

    def write_tile(position: Shape) -> None:
        domain = _tile_domain(array, sums.tile, position)
        chunk = values[_index_within(matrix, domain)].astype(array.dtype.numpy_dtype, copy=False)
        sums.sums[position] = bit_sum(chunk)
        array[domain].write(chunk).result()

    _in_parallel(write_tile, _tiles_in(matrix, sums.tile))


def _spec(folder: Path, name: str) -> dict[str, Any]:
    store = {"driver": "ocdbt", "base": storage.kvstore(folder), "path": name}
    return {"driver": "zarr", "kvstore": store}


def _chunk_shape(array: tensorstore.TensorStore) -> Shape:
    return cast(Shape, array.chunk_layout.read_chunk.shape)  # a zarr array always has one


def _tiles_in(domain: tensorstore.IndexDomain, tile: Shape) -> Iterable[Shape]:
    """Returns the grid positions of the tiles that overlap `domain`."""
    axes = zip(domain.inclusive_min, domain.exclusive_max, tile, strict=True)
    return itertools.product(*(range(start // step, math.ceil(stop / step)) for start, stop, step in axes))


def _tile_domain(array: tensorstore.TensorStore, tile: Shape, position: Shape) -> tensorstore.IndexDomain:
    """Returns the part of `array` that the tile at a position in the grid covers."""
    start = [number * step for number, step in zip(position, tile, strict=True)]
    return tensorstore.IndexDomain(inclusive_min=start, shape=tile).intersect(array.domain)


def _index_within(outer: tensorstore.IndexDomain, inner: tensorstore.IndexDomain) -> Index:
    """Returns the index of `inner` in a NumPy array that holds the values of `outer`."""
    return inner.translate_backward_by[outer.origin].index_exp


def _in_parallel(function: Callable[[Any], Any], chunks: Iterable[Any]) -> list[Any]:
    """Calls `function` on a few chunks at a time. Given a whole array, the store would buffer all of them at once."""
    with ThreadPoolExecutor(CHUNKS_AT_ONCE) as pool:
        return list(pool.map(function, chunks))
