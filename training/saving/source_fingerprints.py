"""What a run records of the files that its config names, so that a resume notices other files under the same name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import storage
from ...errors import UserError
from ...weights import file_fingerprints
from ...weights.checkpoints import saved_steps
from ...weights.meshlm_folders import is_meshlm_folder

KEYS = ("model.source", "tokenizer.source", "tokenizer.chat_template", "objective.reference", "objective.teacher")

# A source as config.json stores it: its "path", the fingerprint of its files under "mark", and for a run or a converted
# folder the "step" that was used. From version 0.1, the fingerprint is a string and there is no step.
SourceRecord = dict[str, Any]


def find_paths(settings: Mapping[str, Any]) -> dict[str, Path]:
    """Returns the absolute path of each source in a flattened config. Hub ids and sources that are gone have none."""
    paths = {}
    for key in KEYS:
        try:
            if settings[key] and (path := storage.absolute(storage.path(settings[key], key))).exists():
                paths[key] = path
        except UserError:  # a run that resumes does not need the source, and a new run fails when it opens it
            continue
    return paths


def files_of(key: str, path: Path, step: int | None = None) -> file_fingerprints.Files:
    """Returns the files that the source `key` takes from `path`. Of a run, it takes `step`, by default the latest."""
    is_run = path.is_dir() and is_meshlm_folder(path)  # or a converted folder, which has the same layout
    if key.startswith("tokenizer."):
        folder = path / "tokenizer" if is_run else path
        return file_fingerprints.matching_files(folder, file_fingerprints.TOKENIZER_FILES)
    if is_run and (steps := saved_steps(path)):
        return file_fingerprints.checkpoint_files(path, steps[-1] if step is None else step)
    return file_fingerprints.matching_files(path)


def make_record(key: str, path: Path, earlier: SourceRecord | None = None) -> SourceRecord:
    """Returns the record of a source. `earlier` is the one that the run began with, which has been found to match."""
    if earlier and earlier.get("step") is not None:  # the source may have newer steps by now, or have lost that one
        return earlier | {"path": str(path)}
    step = None if key.startswith("tokenizer.") or not path.is_dir() else max(saved_steps(path), default=None)
    known = earlier["mark"] if earlier and isinstance(earlier["mark"], dict) else None
    return {"path": str(path), "step": step, "mark": file_fingerprints.fingerprint(files_of(key, path, step), known)}


def matches(key: str, path: Path, record: SourceRecord) -> bool:
    """Returns whether `path` holds the source that `record` describes. A run that has trained on is still that run."""
    fingerprint = record["mark"]
    if isinstance(fingerprint, str):  # version 0.1 recorded it
        return not storage.is_remote(path) and file_fingerprints.sampled_fingerprint(path) == fingerprint
    step = record["step"]
    if step is not None and step not in saved_steps(path):  # that run may have deleted the step as it went on
        return str(path) == record["path"] and step < max(saved_steps(path), default=0)
    return file_fingerprints.is_unchanged(files_of(key, path, step), fingerprint)
