"""Works out the disk space that a job needs, so that a lack of it is found before the first step and not at a save."""

import collections
import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ... import storage
from ...configs.base import CheckpointConfig
from ...errors import UserError
from ...weights.checkpoints import leftovers, saved_steps
from ...weights.hub import Repository
from ...weights.model_source import ModelSource
from ...weights.weight_files import pending_download_bytes
from ..program import Program

MOVE_DOWNLOADS = (
    "set HF_HOME to a folder on a larger disk, or convert the model once with convert.py --to=orbax and read it from"
    " gs://"
)
MOVE_RUN = "set run_dir to gs://BUCKET/PATH or to a folder on a larger disk"


class DiskNeed(NamedTuple):
    """The space that one thing will take."""

    folder: Path  # it may not exist yet
    bytes: int
    purpose: str  # such as "the download of ORG/NAME"
    fix: str  # what the user can do if there is no room

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes)} for {self.purpose}"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"


def repositories(sources: Iterable[ModelSource | None]) -> list[Repository]:
    """Returns the distinct repositories that hold the weights of these models, and of any adapter's base."""
    models = [source for source in sources if source]
    models += [model.adapter.base for model in models if model.adapter]
    return list({model.repository.folder: model.repository for model in models if model.repository}.values())


def download_needs(sources: Iterable[ModelSource | None], as_new_host: bool = False) -> list[DiskNeed]:
    """Returns what this host has yet to download, or with `as_new_host` what one with an empty cache would.

    It raises an error for weights that are gated or missing.
    """
    needs = []
    for repository in repositories(sources):
        size = pending_download_bytes(repository) + (_cached_bytes(repository) if as_new_host else 0)
        fix = "set TMPDIR to a folder on a larger disk" if repository.bucket else MOVE_DOWNLOADS
        if size:
            needs.append(DiskNeed(repository.folder, size, purpose=f"the download of {repository.name}", fix=fix))
    return needs


def checkpoint_needs(
    config: CheckpointConfig, program: Program, folder: Path, start_step: int, steps: int | None
) -> list[DiskNeed]:
    """Returns the most that the run's checkpoints, and its copy of the reference, will add to `folder` at any time."""
    saved = saved_steps(folder)
    count = _count_saves(config, start=max(saved, default=start_step), steps=steps)
    if config.keep:
        # An old checkpoint is deleted only when a new one is whole. With checkpoint.best, the latest is kept as well.
        max_at_once = config.keep + 1 + bool(config.best)
        count = min(count, max(max_at_once - len(saved), 1))
    if not count:
        return []

    state = program.abstract_state
    size = _total_bytes(state.params if program.policy.weight_plan.lora else state.all_params())
    if config.optimizer:
        size += _total_bytes(state.optimizer)
    fix = MOVE_RUN
    if config.keep != 1:
        fix += ", or lower checkpoint.keep" if config.keep else ", or set checkpoint.keep"

    growth = max(count * size - _bytes_in(leftovers(folder)), 0)  # what a kill left of a save will be deleted
    needs = [DiskNeed(folder, growth, purpose=f"{count} checkpoint(s) of {format_bytes(size)}", fix=fix)]
    reference_size = _total_bytes(state.frozen.reference)
    if reference_size and not saved:
        growth = max(reference_size - _bytes_in([folder / "reference"]), 0)  # a run that starts again replaces its copy
        needs.append(DiskNeed(folder, growth, purpose=f"the copy of the {program.objective.reference_key}", fix=fix))
    return needs


def check_room(needs: Sequence[DiskNeed]) -> None:
    """Refuses a job whose needs on any one disk of this host add up to more than is free there."""
    by_disk: dict[int, list[DiskNeed]] = collections.defaultdict(list)
    for need in needs:
        if not storage.is_remote(need.folder):
            by_disk[_nearest_existing(need.folder).stat().st_dev].append(need)
    for on_disk in by_disk.values():
        folder = _nearest_existing(on_disk[-1].folder)
        check_total(on_disk, shutil.disk_usage(folder).free, f"the disk of {folder}")


def check_total(needs: Sequence[DiskNeed], free: int, disk: str) -> None:
    """Refuses needs that add up to more than the `free` bytes of the `disk` that they share."""
    if (total := sum(need.bytes for need in needs)) > free:
        fixes = dict.fromkeys(need.fix for need in sorted(needs, key=lambda need: -need.bytes))
        raise UserError(
            f"The job needs {format_bytes(total)} on {disk}, which has room for {format_bytes(free)}:"
            f" {', '.join(map(str, needs))}. To make room, {'; or '.join(fixes)}."
        )


def _cached_bytes(repository: Repository) -> int:
    """Returns the size of the weights that this host has downloaded already."""
    files = storage.children(repository.folder) if repository.on_hub else []
    return sum(file.stat().st_size for file in files if file.suffix in (".safetensors", ".bin"))


def _bytes_in(folders: Iterable[Path]) -> int:
    """Returns the size of the files in local folders. A bucket is taken to have room, so it is not asked."""
    local = (folder for folder in folders if not storage.is_remote(folder))
    return sum(file.stat().st_size for folder in local for file in folder.rglob("*") if file.is_file())


def _count_saves(config: CheckpointConfig, start: int, steps: int | None) -> int:
    """Returns how many checkpoints are written after step `start`. A run of unknown length is taken to keep going."""
    if steps is None:
        return config.keep + 2 if config.every else int(config.last)
    if steps <= start:
        return 0
    if not config.every:
        return int(config.last)
    periodic = steps // config.every - start // config.every
    return periodic + bool(config.last and steps % config.every)


def _total_bytes(tree: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _nearest_existing(folder: Path) -> Path:
    """Returns the folder, or the nearest one above it that exists."""
    folder = folder.resolve()
    return next(path for path in (folder, *folder.parents) if path.exists())
