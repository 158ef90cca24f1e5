"""Recognises the folders that meshlm writes in its own format: run folders and converted folders.

Both have a `config.json` with the format's version, the model's own `config.json` in `model/`, a `tokenizer/` and
`checkpoints/`.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import storage
from ..errors import UserError
from ..kernels.quant_formats import QuantFormat
from .checkpoints import ranked_steps, read_record
from .json_files import read_json

FOLDER_FORMAT = 1


def is_meshlm_folder(folder: Path) -> bool:
    """Returns whether `folder` is a run folder or a converted folder, and refuses one of another version."""
    file = folder / "config.json"
    version = read_json(file).get("meshlm_format") if file.exists() else None
    if version is not None and version != FOLDER_FORMAT:
        raise UserError(f"{folder} has format {version}, and this meshlm reads format {FOLDER_FORMAT}. Upgrade meshlm.")
    return version is not None


def split_step(source: str, key: str) -> tuple[str, int | None]:
    """Splits RUN@STEP or RUN@best into the run and the step's number. Any other source is returned with None.

    `key` is the config key that named the source.
    """
    run, _, step = source.rpartition("@")
    if not (run and re.fullmatch(r"\d+|best", step)):
        return source, None
    folder = storage.path(run, key)
    if not is_meshlm_folder(folder):
        return source, None
    steps = ranked_steps(folder)
    if step == "best":
        if not steps or "score" not in read_record(folder, steps[0]):
            raise UserError(f"{key}: {run} was not saved with checkpoint.best. Its steps are {sorted(steps)}.")
        return run, steps[0]
    if int(step) not in steps:
        raise UserError(f"{key}: {run} has no step {step}. Its steps are {sorted(steps)}.")
    return run, int(step)


def formats_to_json(formats: Mapping[str, QuantFormat]) -> dict[str, Any]:
    """Returns the quantized formats of weights, by name, as a folder records them."""
    return {name: dataclasses.asdict(format) for name, format in formats.items()}


def formats_from_json(recorded: Mapping[str, Any]) -> dict[str, QuantFormat]:
    return {name: QuantFormat(**fields) for name, fields in recorded.items()}
