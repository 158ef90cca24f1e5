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

from .. import storage
from . import checkpoints
from .checkpoints import Checkpoints, Damaged, read_record, stacked_axes
from .mapping import Index

CHUNKS_AT_ONCE = 4


class CheckpointWeights:
    """The `Weights` of one checkpoint. Orbax reads whole arrays, so this opens its store directly to read parts."""

    def __init__(self, folder: Path, step: int):
        read_record(folder, step)  # refuses a newer format
        self._folder = storage.absolute(folder) / "checkpoints" / str(step)
        self._context = tensorstore.Context()
        self._arrays: dict[str, tensorstore.TensorStore] = {}

    def dtype(self, name: str) -> np.dtype:
        return self._open(name).dtype.numpy_dtype

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        part = self._open(name)[index]
        result = np.empty(part.shape, dtype)

        def copy(chunk: tensorstore.TensorStore, place: Index) -> None:
            result[place] = chunk.read().result()

        try:
            _by_chunk(part, copy)
        except ValueError as error:
            raise Damaged(self._folder, error) from error
        return result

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

    def write(self, likes: Mapping[str, Any], read: Callable[[Index], Mapping[str, np.ndarray]]) -> None:
        """Arrays with the same stacked axes, by name. `read` is asked for one index of those axes at a time."""
        name, like = next(iter(likes.items()))
        try:
            with ThreadPoolExecutor(1) as pool:
                arrays = {name: pool.submit(self._create, name, like).result() for name, like in likes.items()}
            for at in np.ndindex(like.shape[: len(stacked_axes(len(like.shape)))]):
                index = tuple(slice(each, each + 1) for each in at)
                for name, values in read(index).items():
                    _store(arrays[name][index], values)
                    del values  # before the next is read
        except ValueError as error:
            if "os_error_code" not in str(error):  # tensorstore reports a full disk as a ValueError
                raise
            raise OSError(f"{name} cannot be written: {str(error).partition(' [source')[0]}") from error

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


def _store(part: tensorstore.TensorStore, values: np.ndarray) -> None:
    _by_chunk(part, lambda chunk, place: chunk.write(values[place]).result())


def _spec(folder: Path, name: str) -> dict[str, Any]:
    store = {"driver": "ocdbt", "base": storage.kvstore(folder), "path": name}
    return {"driver": "zarr", "kvstore": store}


def _by_chunk(part: tensorstore.TensorStore, act: Callable[[tensorstore.TensorStore, Index], object]) -> None:
    """Calls `act` with each chunk's share of `part`, and its place there. Left alone, the store buffers all at once."""
    steps = cast(tuple[int, ...], part.chunk_layout.read_chunk.shape)  # a zarr array always has them
    cuts = []
    for start, size, step in zip(part.origin, part.shape, steps, strict=True):
        edges = [0, *range(step - start % step, size, step), size]
        cuts.append([slice(*pair) for pair in itertools.pairwise(edges)])
    part = part.translate_to[0]
    with ThreadPoolExecutor(CHUNKS_AT_ONCE) as pool:
        list(pool.map(lambda place: act(part[place], place), itertools.product(*cuts)))
