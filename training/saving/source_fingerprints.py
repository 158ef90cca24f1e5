"""What a run records of the files that its config names, so that a resume notices other files under the same name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import storage
from ...errors import UserError
from ...weights import file_fingerprints
from ...weights.checkpoints import saved_steps
from ...weights.sources import is_ours

KEYS = ("model.source", "tokenizer.source", "tokenizer.chat_template", "objective.reference", "objective.teacher")

Entry = dict[str, Any]  # a source's path, its mark, and for a run or a converted folder the step that was used


def find_places(settings: Mapping[str, Any]) -> dict[str, Path]:
    """Returns where each source is, however it was spelled. Hub ids, and sources that are gone, are left out."""
    places = {}
    for key in KEYS:
        try:
            if settings[key] and (path := storage.absolute(storage.path(settings[key], key))).exists():
                places[key] = path
        except UserError:  # a run that resumes does not need it, and for a new run opening it gives the error
            continue
    return places


def files_of(key: str, path: Path, step: int | None = None) -> file_fingerprints.Files:
    """Returns the files that the source `key` takes from `path`, where None stands for a run's latest step."""
    ours = path.is_dir() and is_ours(path)
    if key.startswith("tokenizer."):
        return file_fingerprints.matching_files(path / "tokenizer" if ours else path, file_fingerprints.TOKENIZER_FILES)
    if ours and (steps := saved_steps(path)):
        return file_fingerprints.checkpoint_files(path, steps[-1] if step is None else step)
    return file_fingerprints.matching_files(path)


def make_entry(key: str, path: Path, earlier: Entry | None = None) -> Entry:
    """Returns the entry for a source. `earlier` is the one that the run began with, if it has been found to match."""
    step = None if key.startswith("tokenizer.") or not path.is_dir() else max(saved_steps(path), default=None)
    if earlier and earlier.get("step") is not None:
        return earlier | {"path": str(path)}
    known = earlier["mark"] if earlier and isinstance(earlier["mark"], dict) else None
    return {"path": str(path), "step": step, "mark": file_fingerprints.mark(files_of(key, path, step), known)}


def matches(key: str, path: Path, entry: Entry) -> bool:
    """Returns whether `path` holds the source that `entry` describes. A run that has gone on is still that run."""
    if isinstance(entry["mark"], str):
        return not storage.is_remote(path) and file_fingerprints.sampled_mark(path) == entry["mark"]
    if (step := entry["step"]) is not None and step not in (steps := saved_steps(path)):
        return str(path) == entry["path"] and step < max(steps, default=0)
    return file_fingerprints.is_unchanged(files_of(key, path, step), entry["mark"])
