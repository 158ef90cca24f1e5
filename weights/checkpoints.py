"""Orbax checkpoints: `checkpoints/STEP/params`, and in a run `checkpoints/STEP/optimizer`.

`checkpoints/STEP/record` is a JSON object: the format's version, checksums, and whatever the saver adds.
A file `kept/STEP` says why that step is never deleted.
"""

import contextlib
import functools
import itertools
import json
import logging
import math
import os
import re
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from .. import hosts, storage
from ..errors import UserError
from . import quiet_orbax
from .checksums import Shape, TileSums, item_sum, tile_sums
from .hub import read_json

FORMAT = 2  # 1 had no record
CHUNK_BYTES = 32 << 20  # a read of one layer or one shard touches little else
SAVE_SECONDS = 3600  # Orbax gives up on a save after this long
COMMITTED = "commit_success.txt"

log = logging.getLogger(__name__)


class Damaged(UserError):
    def __init__(self, folder: Path, cause: object):
        self.cause = _first_line(cause)
        super().__init__(
            f"The checkpoint {folder} cannot be read ({self.cause}). Copy or convert it again. In a run, you can also"
            " move it away to use the one before it."
        )


def leftovers(folder: Path) -> list[Path]:
    """Returns what a kill left of a save or a deletion in a run's folder. The next save removes it first."""
    return [
        path
        for path in storage.children(folder / "checkpoints")
        if path.name.endswith((".orbax-checkpoint-tmp", ".deleted")) or (path.name.isdigit() and not _is_whole(path))
    ]


def saved_steps(folder: Path) -> list[int]:
    """Whole checkpoints only."""
    return sorted(int(path.name) for path in storage.children(folder / "checkpoints") if _is_whole(path))


def read_record(folder: Path, step: int) -> dict[str, Any]:
    path = folder / "checkpoints" / str(step)
    try:
        if not (path / "record").exists() and "record" not in read_json(path / "_CHECKPOINT_METADATA")["item_handlers"]:
            return {"format": 1}
        record = read_json(path / "record" / "metadata")
        newer = record["format"] > FORMAT
    except (UserError, KeyError, TypeError) as error:
        raise Damaged(path, error) from error
    if newer:
        raise UserError(f"{path} has format {record['format']}, and this meshlm reads up to {FORMAT}. Upgrade meshlm.")
    if "crc32" in record and record.pop("crc32") != _crc32(record):
        raise Damaged(path, "the checksum of its record is wrong")
    return record


def make_record(fields: Mapping[str, Any], sums: Mapping[str, Mapping[str, TileSums]]) -> dict[str, Any]:
    """Returns a checkpoint's record. `sums` are by item, and then by the array's name in the store."""
    stored = {item: {name: each.to_json() for name, each in arrays.items()} for item, arrays in sums.items()}
    record = json.loads(json.dumps({**fields, "format": FORMAT, "tile_sums": stored}))  # as it will be read back
    return record | {"crc32": _crc32(record)}


def recorded_sums(record: Mapping[str, Any], item: str) -> dict[str, TileSums]:
    """Returns the sums of an item's arrays, by name. Older checkpoints have none."""
    return {name: TileSums.from_json(each) for name, each in record.get("tile_sums", {}).get(item, {}).items()}


def keep_step(folder: Path, step: int, reason: str) -> None:
    """Exempts a step from `checkpoint.keep`, also in a job that is running now."""
    file = folder / "kept" / str(step)
    reasons = file.read_text().splitlines() if file.exists() else []
    if reason not in reasons:
        storage.write(file, "".join(f"{each}\n" for each in [*reasons, reason]).encode())


def ranked_steps(folder: Path) -> list[int]:
    """Lowest `score` first, and then the latest of those without one."""

    def score(step: int) -> float:
        try:
            return read_record(folder, step).get("score", math.inf)
        except Damaged:
            return math.inf

    return sorted(reversed(saved_steps(folder)), key=score)


class Checkpoints:
    """Saves in the background, and restores onto any mesh. All hosts must make the same calls.

    Orbax's own manager is not used: when it deletes a step, a kill leaves half of it under its plain name.
    """

    def __init__(self, folder: Path, keep: int = 0):
        ocp = quiet_orbax.load()
        self._ocp, self._run, self._keep = ocp, storage.absolute(folder), keep
        self._folder = self._run / "checkpoints"
        # Made in the background, a folder that cannot be created leaves the writers waiting for it.
        options = ocp.options.AsyncOptions(timeout_secs=SAVE_SECONDS, create_directories_asynchronously=False)
        self._saver = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        self._finisher = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, step: int, record: Mapping[str, Any] | None = None, **items: Any) -> None:
        """The first process's `record` is kept, and `read_record` gives it back."""

        def chunks(array: Any) -> Any:
            # Without `shard_axes` Orbax cuts the longest axes, and every chunk holds a sliver of every layer.
            return self._ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=stacked_axes(np.ndim(array)))

        self.wait()
        hosts.on_first(self._sweep)
        args = self._ocp.args
        trees = {name: args.PyTreeSave(tree, jax.tree.map(chunks, tree)) for name, tree in items.items()}
        described = args.JsonSave(make_record(record or {}, {name: _sums(tree) for name, tree in items.items()}))
        try:
            self._saver.save(self._folder / str(step), args=args.Composite(**trees, record=described))
        except (OSError, ValueError) as error:
            raise self._unsaved(step, error) from error
        self._saving = self._finisher.submit(self._finish, step)

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        """Each keyword gives an item's shapes, dtypes and shardings. If one host finds damage, all raise `Damaged`."""
        path, restore_args = self._folder / str(step), self._ocp.checkpoint_utils.construct_restore_args
        items, record, cause = {}, {}, None
        try:
            record = read_record(self._run, step)
            like = {name: tree for name, tree in like.items() if name not in record.get("without", ())}
        except Damaged as error:
            cause = error.cause
        try:
            for name, tree in like.items() if cause is None else ():
                # The bare handler has no barrier, at which the other hosts would wait for one that has failed.
                with contextlib.closing(self._ocp.PyTreeCheckpointHandler()) as handler:
                    args = self._ocp.args.PyTreeRestore(tree, restore_args=restore_args(tree))
                    items[name] = handler.restore(epath.Path(path / name), args=args)
        except jax.errors.JaxRuntimeError:  # the devices' fault, not the files'
            raise
        except Exception as error:  # Orbax wraps whatever its storage raises in a bare Exception
            cause = _first_line(error)
        if causes := [each for each in hosts.gather(cause) if each is not None]:
            raise Damaged(path, causes[0])
        for item, tree in items.items():
            if saved := recorded_sums(record, item):
                for name, found in _sums(tree).items():
                    if found.total != saved[name].total:
                        raise Damaged(path, f"the checksum of {name} in {item} is wrong")
            elif item in record.get("checksums", {}) and item_sum(tree) != record["checksums"][item]:
                raise Damaged(path, f"the checksum of {item} is wrong")
        return items

    def restore_latest(self, **like: Any) -> tuple[int, dict[str, Any]]:
        """The latest step that can be read, and its items. Later ones are moved to `damaged/`."""
        causes: dict[int, str] = {}
        for step in reversed(hosts.gather(saved_steps(self._run))[0]):
            try:
                items = self.restore(step, **like)
            except Damaged as error:
                causes[step] = error.cause
                continue
            # Only now, since a fault that is not in the files would have failed on this step too.
            for damaged, cause in causes.items():
                hosts.on_first(functools.partial(self._set_aside, damaged, cause, step))
            return step, items
        listed = "; ".join(f"step {step}: {cause}" for step, cause in causes.items())
        raise UserError(f"No checkpoint in {self._folder} can be read ({listed}). Copy one back, or use a new run_dir.")

    def check(self) -> None:
        """Raises if the save in the background has failed. Does not wait."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """Waits for a save in progress."""
        with self._finisher, contextlib.closing(self._saver):
            self.wait()

    def _finish(self, step: int) -> None:
        try:
            self._saver.wait_until_finished()
        except Exception as error:
            raise self._unsaved(step, error) from error
        if hosts.is_first() and self._keep:
            scored = read_record(self._run, step).get("ranked")  # older ones go only for one that is there and opens
            steps = saved_steps(self._run)
            kept = ranked_steps(self._run)[: self._keep] if scored else steps[-self._keep :]
            for old in sorted(set(steps) - {step, *kept}):
                if not (self._run / "kept" / str(old)).exists():
                    self._delete(old)

    def _unsaved(self, step: int, error: Exception) -> OSError:
        if hosts.count() == 1:  # else other hosts may still be writing, and the next save sweeps
            with contextlib.suppress(OSError):
                self._sweep()
        number = storage.error_number(error)
        cause = os.strerror(number) if number else _first_line(error)
        return OSError(
            f"Step {step} could not be saved in {self._folder}: {cause}. Earlier checkpoints are whole."
            " If the disk is full, make room for one more than checkpoint.keep, and run the command again."
        )

    def _sweep(self) -> None:
        """Removes what a kill left of a save or a deletion."""
        for path in leftovers(self._folder.parent):
            storage.remove(path)

    def _delete(self, step: int) -> None:
        """The first move makes it no checkpoint at all."""
        path = self._folder / str(step)
        if storage.is_remote(path):
            (path / COMMITTED).unlink()
        else:
            path = path.rename(path.with_suffix(".deleted"))
        storage.remove(path)

    def _set_aside(self, step: int, cause: str, instead: int) -> None:
        path = self._folder / str(step)
        places = (self._run / "damaged" / (f"{step}.{number}" if number else str(step)) for number in itertools.count())
        place = next(place for place in places if not place.exists())
        log.warning(
            "WARNING: the checkpoint of step %d is damaged (%s). It is moved to %s, and the run goes back to step %d.",
            *(step, cause, place, instead),
        )
        if storage.is_remote(path):
            storage.copy(path, place)
            self._delete(step)
        else:
            place.parent.mkdir(exist_ok=True)
            path.rename(place)


def stacked_axes(rank: int) -> tuple[int, ...]:
    """Layers, then experts. A stack of vectors is small enough to count as one matrix."""
    return tuple(range(rank - 2))


def _is_whole(path: Path) -> bool:
    """On a disk, Orbax gives a step its plain name when everything is written. In a bucket it adds a file."""
    return path.name.isdigit() and (not storage.is_remote(path) or (path / COMMITTED).exists())


def _sums(tree: Any) -> dict[str, TileSums]:
    """Returns the sums of the tree's arrays on devices, under the names that Orbax stores them by."""
    leaves = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}
    arrays = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, jax.Array)}
    return tile_sums(arrays, {name: _chunk_shape(array) for name, array in arrays.items()})


def _chunk_shape(array: jax.Array) -> Shape:
    """Returns the chunks that Orbax cuts a shard into. Other tiles would be as correct, but cost readers more."""
    from orbax.checkpoint._src.arrays.subchunking import choose_chunk_shape

    shard = array.sharding.shard_shape(array.shape)
    return tuple(choose_chunk_shape(array.shape, shard, array.dtype, CHUNK_BYTES, shard_axes=stacked_axes(array.ndim)))


def _crc32(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _first_line(error: object) -> str:
    """TensorStore appends its source lines, and Orbax a whole spec."""
    return re.split(r"\n| \[source| \[tensorstore|\. See full", str(error).strip())[0][:400]
