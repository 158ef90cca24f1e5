"""Keeps the reference or teacher in the run folder, so that a resume does not depend on its source."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ... import hosts, storage
from ...errors import UserError
from ...kernels.quant_formats import QuantFormat
from ...layers.parameters import Params
from ...layers.quantized import Quantized
from ...weights.checkpoints import Checkpoints
from ...weights.converted import stored_arrays
from ...weights.folder_description import write_description
from ...weights.model_source import ModelSource


class ReferenceWriter:
    """Writes a new run's reference once, in the background: its weights, or the scores that were computed from them."""

    def __init__(self, run_path: Path, source: ModelSource, scores: Mapping[str, np.ndarray]):
        self._folder = run_path / "reference"
        self._source = source
        self._scores = scores
        self._has_started = False
        self._checkpoints: Checkpoints | None = None

    def start(self, params: Params | None) -> None:
        """Begins to write, unless that has begun. `params` are the reference's own weights, if they stay in memory."""
        if self._has_started:
            return
        self._has_started = True
        formats = {name: weight.format for name, weight in (params or {}).items() if isinstance(weight, Quantized)}
        hosts.on_first(lambda: self._write_files(formats))
        if params:
            self._checkpoints = Checkpoints(self._folder)
            self._checkpoints.save(0, params=stored_arrays(params))

    def check(self) -> None:
        """Raises the error of the background write, if it has failed."""
        if self._checkpoints:
            self._checkpoints.check()

    def wait(self) -> None:
        if self._checkpoints:
            self._checkpoints.wait()

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()

    def _write_files(self, formats: Mapping[str, QuantFormat]) -> None:
        write_description(self._source, self._folder, {}, formats)
        for key, scores in self._scores.items():
            np.save(buffer := io.BytesIO(), scores)
            storage.write(self._folder / f"{key}.npy", buffer.getvalue())


def read_reference_scores(run_path: Path, key: str) -> np.ndarray:
    """Returns the precomputed log-probabilities of the data `key`, as [examples, sequences]."""
    file = run_path / "reference" / f"{key}.npy"
    try:
        return np.load(io.BytesIO(file.read_bytes()))
    except (FileNotFoundError, EOFError, ValueError) as error:
        raise UserError(f"{file} cannot be read, and the run cannot go on without it. Copy it back.") from error
