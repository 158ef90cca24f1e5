"""Writes a model as a converted folder, which is laid out like a run folder with one checkpoint."""

import functools
from pathlib import Path

import numpy as np

from ..inputs.tokenizer import Tokenizer
from ..layers.decoder import Decoder
from ..layers.parameters import specs
from .checkpoints import CheckpointWriter
from .export import whole_or_nothing
from .mapping import Index
from .safetensors_io import read_in_range
from .sources import Source


def export_orbax(source: Source, tokenizer: Tokenizer | None, output: Path, dtype: str) -> None:
    """Holds one layer's, or one expert's, matrix in memory at a time. The dtype "auto" keeps the stored ones."""

    def read(name: str, dtype: np.dtype, index: Index) -> np.ndarray:
        label = name + "".join(f"[{part.start}]" for part in index)
        return read_in_range(label, lambda: source.weights.read(name, index, dtype))

    with whole_or_nothing(output) as folder:
        ours = specs(Decoder(source.arch))
        dtypes = {name: source.weights.dtype(name) if dtype == "auto" else np.dtype(dtype) for name in ours}
        writer = CheckpointWriter(folder, ours)
        for name, spec in ours.items():
            writer.write(name, spec.shape, dtypes[name], functools.partial(read, name, dtypes[name]))
        source.describe_in(folder, {})
        if tokenizer:
            tokenizer.save(folder / "tokenizer")
