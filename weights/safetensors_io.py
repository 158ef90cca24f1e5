"""Reads and writes Hugging Face weight files, one tensor at a time."""

import dataclasses
import functools
import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from ..errors import UserError
from .hub import Repository, read_json, write_json
from .torch_io import read_torch_file

INDEX = "model.safetensors.index.json"
# In the order in which transformers looks for them, which decides where an earlier save has left files behind.
MODEL_FILES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_DTYPES = {"F32": np.dtype("float32"), "F16": np.dtype("float16"), "BF16": np.dtype(ml_dtypes.bfloat16)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_tensors(repository: Repository, ignored: Callable[[str], object]) -> dict[str, LazyTensor]:
    """The tensors of a repository, by name. Reading one maps its file, so only the parts that are used are read."""
    tensors: dict[str, LazyTensor] = {}
    for file in fetch_weights(repository):
        found = open_file(file, ignored)
        if twice := found.keys() & tensors.keys():
            raise UserError(f"{file} holds {min(twice)}, and so does another shard. Download or copy them again.")
        tensors |= found
    return tensors


def fetch_weights(repository: Repository) -> list[Path]:
    """Returns a model's weight files, after downloading any that are not here yet."""
    names = list(_find_weights(repository, MODEL_FILES))
    if len(files := repository.fetch(names)) < len(names):
        lost = min(set(names) - {file.name for file in files})
        raise repository.missing(f"{repository.name} lists {lost}, but the download did not find it. Try again.")
    return files


def pending_download_bytes(repository: Repository) -> int:
    """Returns the bytes of weights that loading would still download to the disk of `repository.folder`.

    It downloads no weights. It raises `Unreachable` if they are gated or missing. An adapter's base is not counted,
    since that is another repository.
    """
    if not (repository.remote or repository.bucket):
        return 0
    adapter_files = ADAPTER_FILES if repository.fetch(["adapter_config.json"]) else ()
    return sum(_find_weights(repository, (*MODEL_FILES, *adapter_files)).values())


def has_weights(repository: Repository, candidates: Sequence[str]) -> bool:
    return bool(repository.download_sizes(_or_named_file(repository, candidates)))


def _or_named_file(repository: Repository, candidates: Sequence[str]) -> Sequence[str]:
    """Returns the candidates, with the file that config.json names as `transformers_weights` in place of a model's."""
    config = repository.folder / "config.json"
    name = read_json(config).get("transformers_weights") if config.is_file() and INDEX in candidates else None
    if name is None:
        return candidates
    if Path(str(name)).name != name or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise UserError(f"{config}: transformers_weights is {name!r}; it must be a safetensors file in that folder.")
    return [name, *(each for each in candidates if each not in MODEL_FILES)]


def _find_weights(repository: Repository, candidates: Sequence[str]) -> dict[str, int]:
    """Returns the files of the first candidate that exists, whole or in shards, and the bytes to download for each."""
    for name in _or_named_file(repository, candidates):
        if not name.endswith(".index.json"):
            if sizes := repository.download_sizes([name]):
                return sizes
        elif index := repository.fetch([name]):
            names = _shard_names(index[0])
            sizes = repository.download_sizes(names)
            if missing := set(names) - sizes.keys():
                raise repository.missing(
                    f"{repository.name}: {index[0].name} lists {min(missing)}, which is not in that folder. Use a"
                    " complete copy of the model."
                )
            return {name: sizes[name] for name in names}
    raise repository.missing(
        f"{repository.name} has no weights: no model.safetensors, pytorch_model.bin or index of shards. Name a model"
        " that has one of these."
    )


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{index} has no weight_map from tensors to files.")
    names = sorted({str(name) for name in weight_map.values()})
    if paths := [name for name in names if Path(name).name != name]:
        raise UserError(f"{index} lists the path {paths[0]}. Shards must be files in the folder of their index.")
    return names


def open_file(file: Path, ignored: Callable[[str], object] = lambda name: False) -> dict[str, LazyTensor]:
    return (_open_file if file.suffix == ".safetensors" else _open_torch_file)(file, ignored)


def _open_torch_file(file: Path, ignored: Callable[[str], object]) -> dict[str, LazyTensor]:
    arrays = read_torch_file(file, ignored)
    return {name: LazyTensor(array.shape, array.dtype, array.view) for name, array in arrays.items()}


def _open_file(file: Path, ignored: Callable[[str], object]) -> dict[str, LazyTensor]:
    try:
        with safetensors.safe_open(file, "np"):  # checks the header against the file's length
            pass
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is cut off or damaged ({error}). Download or copy it again.") from error
    with file.open("rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        header = json.loads(stream.read(length))
    tensors = {}
    for name, entry in header.items():
        if name == "__metadata__" or ignored(name):
            continue
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{file}: tensor {name} is {entry['dtype']}; only {', '.join(_DTYPES)} can be read.")
        shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]
        read = functools.partial(np.memmap, file, dtype, "r", 8 + length + entry["data_offsets"][0], shape)
        tensors[name] = LazyTensor(shape, dtype, read)
    return tensors


def write_tensors(folder: Path, tensors: Mapping[str, LazyTensor], shard_bytes: int) -> None:
    """Writes one file, or shards of at most `shard_bytes` (or of one larger tensor) and their index."""
    shards: list[dict[str, LazyTensor]] = [{}]
    for name, tensor in tensors.items():
        if shards[-1] and sum(other.nbytes for other in shards[-1].values()) + tensor.nbytes > shard_bytes:
            shards.append({})
        shards[-1][name] = tensor
    if len(shards) == 1:
        return write_file(folder / "model.safetensors", shards[0])
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / file, shard)
        weight_map |= dict.fromkeys(shard, file)
    total = sum(tensor.nbytes for tensor in tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_file(file: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """The library's writer needs the whole file in memory. The format is a length, a JSON header, then the bytes."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        for name, tensor in ordered:
            stream.write(np.ascontiguousarray(read_in_range(name, tensor.read), tensor.dtype).ravel().view("u1").data)


def read_in_range(name: str, read: Callable[[], np.ndarray]) -> np.ndarray:
    """Calls `read`, which may cast. A cast to float16 turns large values into infinities, and those are refused."""
    with np.errstate(over="ignore"):
        array = read()
    if array.dtype == np.float16 and np.isinf(array).any():
        raise UserError(f"{name} has values beyond float16's range of ±65504. Use --dtype=bfloat16 or float32.")
    return array
