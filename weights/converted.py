"""Writes a model as a converted folder, which is laid out like a run folder with one checkpoint."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from ..inputs.tokenizer import Tokenizer
from ..kernels.quant_formats import Format
from ..layers.parameters import Params
from ..layers.quantized import Quantized, quantize, quantize_on_host
from .checkpoint_parts import CheckpointWriter
from .derived import matrix_of
from .export import whole_or_nothing
from .mapping import Index
from .safetensors_io import read_in_range
from .sources import Source


def stored_arrays(params: Params) -> Params:
    """The arrays by their names in a checkpoint, where a quantized weight's parts are NAME.PART."""
    parts = {name: each.parts for name, each in params.items() if isinstance(each, Quantized)}
    plain = {name: each for name, each in params.items() if name not in parts}
    return plain | {f"{name}.{part}": array for name in parts for part, array in parts[name].items()}


def export_orbax(
    source: Source, tokenizer: Tokenizer | None, output: Path, dtype: str, formats: Mapping[str, Format] | None = None
) -> None:
    """Holds one layer's, or one expert's, matrix in memory at a time. The dtype "auto" keeps the stored ones."""
    formats = formats or {}

    def read(name: str, dtype: np.dtype, index: Index) -> np.ndarray:
        label = name + "".join(f"[{part.start}]" for part in index)
        return read_in_range(label, lambda: source.weights.read(name, index, dtype))

    def read_part(name: str, part: str, index: Index) -> np.ndarray:
        matrix = quantize_on_host(matrix_of(source.weights, name, index), formats[name])[part]
        return matrix[(None,) * len(index)]

    with whole_or_nothing(output) as folder:
        arrays: dict[str, tuple[tuple[int, ...], np.dtype, Callable[[Index], np.ndarray]]] = {}
        for name, spec in source.specs.items():
            if name in formats:
                like = jax.ShapeDtypeStruct(spec.shape, np.float32)
                for part, each in jax.eval_shape(functools.partial(quantize, format=formats[name]), like).parts.items():
                    arrays[f"{name}.{part}"] = each.shape, each.dtype, functools.partial(read_part, name, part)
            else:
                chosen = source.weights.dtype(name) if dtype == "auto" else np.dtype(dtype)
                arrays[name] = spec.shape, chosen, functools.partial(read, name, chosen)
        writer = CheckpointWriter(folder, arrays)
        for name, array in arrays.items():
            writer.write(name, *array)
        source.describe_in(folder, {}, formats)
        if tokenizer:
            tokenizer.save(folder / "tokenizer")
