"""Writes the files that describe the model in a run folder or a converted folder. `sources.py` reads them back."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import storage
from ..errors import UserError
from ..kernels.quant_formats import QuantFormat
from ..layers.lora import Lora
from . import file_fingerprints
from .checkpoints import COMMITTED, keep_step, saved_steps
from .json_files import write_json
from .meshlm_folders import FOLDER_FORMAT, formats_to_json, is_meshlm_folder
from .model_source import ModelSource
from .sources import open_source

log = logging.getLogger(__name__)


def write_description(
    source: ModelSource,
    folder: Path,
    settings: Mapping[str, Any],
    formats: Mapping[str, QuantFormat] | None = None,
    lora: Lora | None = None,
) -> None:
    """Writes `config.json` and `model/` into `folder`. With a checkpoint and a tokenizer, it is then a source itself.

    `settings` go into `config.json`, and `formats` are those of the quantized weights. With `lora`, the folder's
    checkpoints hold an adapter for `source`, or for the base of `source` if that is an adapter too.
    """
    record = {"meshlm_format": FOLDER_FORMAT, **settings}
    if formats:
        record["formats"] = formats_to_json(formats)
    if lora:
        base = source.adapter.base if source.adapter else source
        base = base.resized_from or base.unmodified or base
        record["base_vocab_size"] = base.arch.vocab_size
        base = _preserve_base(base, adapter_folder=folder)
        record["adapter"] = dataclasses.asdict(lora)
        record["base"] = base.identity
        record["base_mark"] = file_fingerprints.fingerprint(base.files)
    write_json(folder / "config.json", record)  # first, because it shows that the other files are meshlm's
    write_json(folder / "model" / "config.json", source.config)
    write_json(folder / "model" / "generation_config.json", source.generation_config)


def _preserve_base(base: ModelSource, adapter_folder: Path) -> ModelSource:
    """Makes sure that a base which is a step of a run is not deleted, and returns the base to record.

    The run is told to keep the step. If its folder is not writable, the step is copied into the adapter's folder.
    """
    if base.repository is None or base.step is None:
        return base
    run = base.repository.folder
    try:
        keep_step(run, base.step, f"The adapter {storage.absolute(adapter_folder)} was trained on this step.")
    except OSError as error:
        copy = adapter_folder / "base"
        log.info("%s cannot be told to keep step %d (%s), so it is copied to %s.", run, base.step, error, copy)
        if not is_meshlm_folder(adapter_folder):  # else a kill during the copy would leave a folder that no run accepts
            write_json(adapter_folder / "config.json", {"meshlm_format": FOLDER_FORMAT})
        _copy_step(run=run, step=base.step, target=copy)
        write_json(copy / "config.json", {"meshlm_format": FOLDER_FORMAT, "formats": formats_to_json(base.formats)})
        return open_source(str(copy))
    if base.step not in saved_steps(run):
        raise UserError(f"{run} has just deleted its step {base.step}. Run the command again.")
    return base


def _copy_step(*, run: Path, step: int, target: Path) -> None:
    """Copies a run's model, tokenizer and one checkpoint, without the optimizer's state."""
    storage.remove(target)
    checkpoint = f"checkpoints/{step}"
    for file in storage.find(run / checkpoint):
        name = str(file).removeprefix(f"{run}/")
        if not name.startswith(f"{checkpoint}/optimizer/"):
            storage.copy_file(file, target / name)
    for name in ("model", "tokenizer"):
        storage.copy(run / name, target / name)
    storage.write(target / checkpoint / COMMITTED, b"")
