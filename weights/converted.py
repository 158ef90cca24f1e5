"""Writes a model as a converted folder, which is laid out like a run folder with one checkpoint."""

import functools
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from ..inputs.tokenizer.tokenizer import Tokenizer
from ..kernels.quant_formats import Format
from ..layers.parameters import Params
from ..layers.quantized import Quantized, quantize, quantize_on_host
from .checkpoint_parts import CheckpointWriter
from .derived import matrix_of
from .export import whole_or_nothing
from .mapping import Index
from .reward_input import write_reward_input
from .safetensors_io import read_in_range
from .sources import ModelSource


def stored_arrays(params: Params) -> Params:
    """The arrays by their names in a checkpoint, where a quantized weight's parts are NAME.PART."""
    parts = {name: each.parts for name, each in params.items() if isinstance(each, Quantized)}
    plain = {name: each for name, each in params.items() if name not in parts}
    return plain | {f"{name}.{part}": array for name in parts for part, array in parts[name].items()}


def export_orbax(
    source: ModelSource,
    tokenizer: Tokenizer | None,
    output: Path,
    dtype: str,
    formats: Mapping[str, Format] | None = None,
) -> None:
    """Holds one layer's, or one expert's, matrix in memory at a time. The dtype "auto" keeps the stored ones."""
    formats = formats or {}

    def likes(name: str) -> Params:
        like = jax.ShapeDtypeStruct(source.specs[name].shape, source.weights.dtype(name) if dtype == "auto" else dtype)
        if name not in formats:
            return {name: like}
        return stored_arrays({name: jax.eval_shape(functools.partial(quantize, format=formats[name]), like)})

    def read(name: str, index: Index) -> dict[str, np.ndarray]:
        if name in formats:
            parts = quantize_on_host(matrix_of(source.weights, name, index), formats[name])
            return {f"{name}.{part}": each[(None,) * len(index)] for part, each in parts.items()}
        label = name + "".join(f"[{part.start}]" for part in index)
        return {name: read_in_range(label, lambda: source.weights.read(name, index, arrays[name][name].dtype))}

    with whole_or_nothing(output) as folder:
        arrays = {name: likes(name) for name in source.specs}
        writer = CheckpointWriter(folder, [name for each in arrays.values() for name in each])
        for name, each in arrays.items():
            writer.write(each, functools.partial(read, name))
        source.describe_in(folder, {}, formats)
        write_reward_input(source, folder)
        if tokenizer:
            tokenizer.save(folder / "tokenizer")
