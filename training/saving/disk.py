"""The disk space that a job will take, so that a lack of it is found before the first step and not at a save."""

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
from ...weights.safetensors_io import pending_download_bytes
from ...weights.sources import ModelSource
from ..program import Program

MOVE_DOWNLOADS = (
    "set HF_HOME to a folder on a larger disk, or convert the model once with convert.py --to=orbax and read it from"
    " gs://"
)
MOVE_RUN = "set run_dir to gs://BUCKET/PATH or to a folder on a larger disk"


class DiskNeed(NamedTuple):
    folder: Path  # it may not exist yet
    bytes: int
    purpose: str
    fix: str

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes)} for {self.purpose}"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"


def repositories(sources: Iterable[ModelSource | None]) -> list[Repository]:
    """Returns the distinct repositories that hold the weights of these models, and of any adapter's base."""
    given = [source for source in sources if source]
    bases = [source.adapter.base for source in given if source.adapter]
    return list({each.repository.folder: each.repository for each in given + bases if each.repository}.values())


def download_needs(sources: Iterable[ModelSource | None], as_new_host: bool = False) -> list[DiskNeed]:
    """Returns what this host has yet to download, or with `as_new_host` what one with an empty cache would.

    It raises for weights that are gated or missing.
    """
    sizes = [
        (repository, pending_download_bytes(repository) + (_cached_bytes(repository) if as_new_host else 0))
        for repository in repositories(sources)
    ]
    return [
        DiskNeed(
            folder=repository.folder,
            bytes=size,
            purpose=f"the download of {repository.name}",
            fix="set TMPDIR to a folder on a larger disk" if repository.bucket else MOVE_DOWNLOADS,
        )
        for repository, size in sizes
        if size
    ]


def checkpoint_needs(
    settings: CheckpointConfig, program: Program, folder: Path, start_step: int, steps: int | None
) -> list[DiskNeed]:
    """Returns the most that the run's checkpoints will add to `folder` at any time."""
    saved = saved_steps(folder)
    start = max(saved, default=start_step)
    count = _count_saves(settings, start, steps)
    if settings.keep:
        # An old checkpoint goes only when a new one is whole. Beside the best ones, the latest stays too.
        at_once = settings.keep + 1 + bool(settings.best)
        count = min(count, max(at_once - len(saved), 1))
    if not count:
        return []

    weights = program.abstract_state.params | (
        {} if program.policy.weight_plan.lora else program.abstract_state.frozen.policy
    )
    size = _total_bytes(weights) + (_total_bytes(program.abstract_state.optimizer) if settings.optimizer else 0)
    fewer = ", or lower checkpoint.keep" if settings.keep > 1 else "" if settings.keep else ", or set checkpoint.keep"
    more = max(count * size - _bytes_in(leftovers(folder)), 0)
    needs = [DiskNeed(folder, more, f"{count} checkpoint(s) of {format_bytes(size)}", MOVE_RUN + fewer)]
    if not saved and (reference := _total_bytes(program.abstract_state.frozen.reference)):
        more = max(reference - _bytes_in([folder / "reference"]), 0)  # a run that starts again replaces its copy
        needs.append(DiskNeed(folder, more, f"the copy of the {program.objective.reference_key}", MOVE_RUN + fewer))
    return needs


def check_room(needs: Sequence[DiskNeed]) -> None:
    """Refuses a job whose needs on any one disk of this host add up to more than is free there."""
    by_disk: dict[int, list[DiskNeed]] = collections.defaultdict(list)
    for need in needs:
        if not storage.is_remote(need.folder):
            by_disk[_existing(need.folder).stat().st_dev].append(need)
    for on_disk in by_disk.values():
        place = _existing(on_disk[-1].folder)
        check_total(on_disk, shutil.disk_usage(place).free, f"the disk of {place}")


def check_total(needs: Sequence[DiskNeed], free: int, disk: str) -> None:
    """Refuses needs that add up to more than the `free` bytes of the `disk` that they share."""
    if (total := sum(need.bytes for need in needs)) > free:
        fixes = dict.fromkeys(need.fix for need in sorted(needs, key=lambda need: -need.bytes))
        raise UserError(
            f"The job needs {format_bytes(total)} on {disk}, which has room for {format_bytes(free)}:"
            f" {', '.join(map(str, needs))}. To make room, {'; or '.join(fixes)}."
        )


def _cached_bytes(repository: Repository) -> int:
    files = storage.children(repository.folder) if repository.remote else []
    return sum(file.stat().st_size for file in files if file.suffix in (".safetensors", ".bin"))


def _bytes_in(folders: Iterable[Path]) -> int:
    """Returns the size of the files in local folders. A bucket is taken to have room, so it is not asked."""
    local = (folder for folder in folders if not storage.is_remote(folder))
    return sum(file.stat().st_size for folder in local for file in folder.rglob("*") if file.is_file())


def _count_saves(settings: CheckpointConfig, start: int, steps: int | None) -> int:
    """Returns how many checkpoints are written after step `start`. A run of unknown length is taken to keep going."""
    if steps is None:
        return settings.keep + 2 if settings.every else int(settings.last)
    if steps <= start:
        return 0
    on_the_way = steps // settings.every - start // settings.every if settings.every else 0
    return on_the_way + bool(settings.last and (not settings.every or steps % settings.every))


def _total_bytes(tree: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _existing(folder: Path) -> Path:
    folder = folder.resolve()
    return next(each for each in (folder, *folder.parents) if each.exists())
