"""Saves and restores Orbax checkpoints: a folder's `checkpoints/STEP/params`, and in a run `optimizer` beside it.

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
from .checksums import Shape, TileSums, item_sum, tile_sums
from .json_files import read_json
from .quiet_orbax import filter_orbax_noise

FORMAT = 2
CHUNK_BYTES = 32 << 20  # small enough that a read of one layer or one shard touches little else
SAVE_SECONDS = 3600  # Orbax gives up on a save after this long
COMMITTED = "commit_success.txt"  # in a bucket, Orbax writes this file last

log = logging.getLogger(__name__)


class DamagedCheckpoint(UserError):
    """A checkpoint's files are missing, cut off, or do not match their checksums."""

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
        if path.name.endswith((".orbax-checkpoint-tmp", ".deleted")) or (path.name.isdigit() and not _is_complete(path))
    ]


def saved_steps(folder: Path) -> list[int]:
    """Returns the steps that have a complete checkpoint, in rising order."""
    return sorted(int(path.name) for path in storage.children(folder / "checkpoints") if _is_complete(path))


def read_record(folder: Path, step: int) -> dict[str, Any]:
    """Returns a checkpoint's record, and refuses one that is damaged or of a newer format."""
    path = folder / "checkpoints" / str(step)
    try:
        record = read_json(path / "record" / "metadata")
        is_newer = record["format"] > FORMAT
    except (UserError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(path, error) from error
    if is_newer:
        raise UserError(f"{path} has format {record['format']}, and this meshlm reads up to {FORMAT}. Upgrade meshlm.")
    if "crc32" in record and record.pop("crc32") != _crc32(record):  # version 0.1 wrote none
        raise DamagedCheckpoint(path, "the checksum of its record is wrong")
    return record


def make_record(fields: Mapping[str, Any], sums: Mapping[str, Mapping[str, TileSums]]) -> dict[str, Any]:
    """Returns a checkpoint's record. `sums` are by item, and then by the array's name in the store."""
    stored = {item: {name: tiles.to_json() for name, tiles in arrays.items()} for item, arrays in sums.items()}
    record = json.loads(json.dumps({**fields, "format": FORMAT, "tile_sums": stored}))  # as it will be read back
    return record | {"crc32": _crc32(record)}


def recorded_sums(record: Mapping[str, Any], item: str) -> dict[str, TileSums]:
    """Returns the sums of an item's arrays, by name. Checkpoints of version 0.1 have none."""
    return {name: TileSums.from_json(tiles) for name, tiles in record.get("tile_sums", {}).get(item, {}).items()}


def keep_step(folder: Path, step: int, reason: str) -> None:
    """Exempts a step from `checkpoint.keep`, also in a job that is running now."""
    file = folder / "kept" / str(step)
    reasons = file.read_text().splitlines() if file.exists() else []
    if reason not in reasons:
        storage.write(file, "".join(f"{line}\n" for line in [*reasons, reason]).encode())


def ranked_steps(folder: Path) -> list[int]:
    """Returns the saved steps with the lowest `score` first, and then those without a score, latest first."""

    def score(step: int) -> float:
        try:
            return read_record(folder, step).get("score", math.inf)
        except DamagedCheckpoint:
            return math.inf

    return sorted(reversed(saved_steps(folder)), key=score)


class Checkpoints:
    """Saves in the background, and restores onto any mesh. All hosts must make the same calls.

    Orbax's own manager is not used: when it deletes a step, a kill leaves half of it under its plain name.
    """

    def __init__(self, folder: Path, keep: int = 0):
        """`keep` is the number of checkpoints that stay after a save, and 0 keeps all."""
        import orbax.checkpoint as ocp  # slow to import, and serving and most conversions do without it

        filter_orbax_noise()
        self._run = storage.absolute(folder)
        self._folder = self._run / "checkpoints"
        self._keep = keep
        # If the folders were made in the background, one that cannot be created would leave the writers waiting.
        options = ocp.options.AsyncOptions(timeout_secs=SAVE_SECONDS, create_directories_asynchronously=False)
        self._saver = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        self._finisher = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, step: int, record: Mapping[str, Any] | None = None, **items: Any) -> None:
        """Begins to save the trees `items`. The first process's `record` is stored too, for `read_record`."""
        import orbax.checkpoint as ocp

        def save_args(array: Any) -> Any:
            # Without `shard_axes` Orbax cuts the longest axes, and every chunk holds a sliver of every layer.
            return ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=stacked_axes(np.ndim(array)))

        self.wait()
        hosts.on_first(self._remove_leftovers)
        trees = {name: ocp.args.PyTreeSave(tree, jax.tree.map(save_args, tree)) for name, tree in items.items()}
        record = make_record(record or {}, {name: _sums(tree) for name, tree in items.items()})
        args = ocp.args.Composite(**trees, record=ocp.args.JsonSave(record))
        try:
            self._saver.save(self._folder / str(step), args=args)
        except (OSError, ValueError) as error:
            raise self._failed_save(step, error) from error
        self._saving = self._finisher.submit(self._finish, step)

    def restore(self, step: int, **abstract_items: Any) -> dict[str, Any]:
        """Restores and verifies a step's items. Each keyword gives an item's shapes, dtypes and shardings.

        An item that the step was saved without is left out. If one host finds damage, all raise `DamagedCheckpoint`.
        """
        path = self._folder / str(step)
        record, items, cause = {}, {}, None
        try:
            record = read_record(self._run, step)
        except DamagedCheckpoint as error:
            cause = error.cause
        else:
            wanted = {name: tree for name, tree in abstract_items.items() if name not in record.get("without", ())}
            try:
                items = {name: _restore_item(path / name, tree) for name, tree in wanted.items()}
            except jax.errors.JaxRuntimeError:  # the devices' fault, not the files'
                raise
            except Exception as error:  # Orbax wraps whatever its storage raises in a bare Exception
                cause = _first_line(error)
        for host_cause in hosts.gather(cause):
            if host_cause is not None:
                raise DamagedCheckpoint(path, host_cause)
        for name, tree in items.items():
            _verify_item(path, record, name, tree)
        return items

    def restore_latest(self, **abstract_items: Any) -> tuple[int, dict[str, Any]]:
        """Returns the latest step that can be read, and its items. Later steps are moved to `damaged/`."""
        causes: dict[int, str] = {}
        for step in reversed(hosts.gather(saved_steps(self._run))[0]):
            try:
                items = self.restore(step, **abstract_items)
            except DamagedCheckpoint as error:
                causes[step] = error.cause
                continue
            # They are moved only now, since a fault that is not in the files would have failed on this step too.
            for damaged_step, cause in causes.items():
                hosts.on_first(functools.partial(self._set_aside, damaged_step, cause, fallback_step=step))
            return step, items
        listed = "; ".join(f"step {step}: {cause}" for step, cause in causes.items())
        raise UserError(f"No checkpoint in {self._folder} can be read ({listed}). Copy one back, or use a new run_dir.")

    def check(self) -> None:
        """Raises the error of the save in the background, if that has failed. It does not wait."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Waits for a save in progress, and raises its error if it fails."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """Waits for a save in progress, and ends the background threads."""
        with self._finisher, contextlib.closing(self._saver):
            self.wait()

    def _finish(self, step: int) -> None:
        """Waits in the background until `step` is written, and then deletes the steps beyond `keep`."""
        try:
            self._saver.wait_until_finished()
        except Exception as error:
            raise self._failed_save(step, error) from error
        if hosts.is_first() and self._keep:
            # This read also makes sure that the new step opens, before older ones are deleted.
            is_ranked = read_record(self._run, step).get("ranked")
            steps = saved_steps(self._run)
            kept = ranked_steps(self._run)[: self._keep] if is_ranked else steps[-self._keep :]
            for old in sorted(set(steps) - {step, *kept}):
                if not (self._run / "kept" / str(old)).exists():
                    self._delete(old)

    def _failed_save(self, step: int, error: Exception) -> OSError:
        """Removes what a failed save has written, and returns the error to raise."""
        if hosts.count() == 1:  # else other hosts may still be writing, and the next save removes it
            with contextlib.suppress(OSError):
                self._remove_leftovers()
        number = storage.error_number(error)
        cause = os.strerror(number) if number else _first_line(error)
        return OSError(
            f"Step {step} could not be saved in {self._folder}: {cause}. Earlier checkpoints are whole."
            " If the disk is full, make room for one more than checkpoint.keep, and run the command again."
        )

    def _remove_leftovers(self) -> None:
        for path in leftovers(self._run):
            storage.remove(path)

    def _delete(self, step: int) -> None:
        """Deletes a step. It first stops counting as a checkpoint, so that a kill cannot leave half of one."""
        path = self._folder / str(step)
        if storage.is_remote(path):
            (path / COMMITTED).unlink()
        else:
            path = path.rename(path.with_suffix(".deleted"))
        storage.remove(path)

    def _set_aside(self, step: int, cause: str, *, fallback_step: int) -> None:
        """Moves a damaged step to a name in `damaged/` that is not taken."""
        path = self._folder / str(step)
        names = (f"{step}.{number}" if number else str(step) for number in itertools.count())
        target = self._run / "damaged" / next(name for name in names if not (self._run / "damaged" / name).exists())
        log.warning(
            "WARNING: the checkpoint of step %d is damaged (%s). It is moved to %s, and the run goes back to step %d.",
            step,
            cause,
            target,
            fallback_step,
        )
        if storage.is_remote(path):
            storage.copy(path, target)
            self._delete(step)
        else:
            target.parent.mkdir(exist_ok=True)
            path.rename(target)


def stacked_axes(rank: int) -> tuple[int, ...]:
    """Returns an array's axes of layers and experts. A stack of vectors is small enough to count as one matrix."""
    return tuple(range(rank - 2))


def _is_complete(path: Path) -> bool:
    """Returns whether a step is fully written. On a disk Orbax then gives it its name, and in a bucket adds a file."""
    return path.name.isdigit() and (not storage.is_remote(path) or (path / COMMITTED).exists())


def _restore_item(path: Path, abstract_tree: Any) -> Any:
    import orbax.checkpoint as ocp

    restore_args = ocp.checkpoint_utils.construct_restore_args(abstract_tree)
    # The bare handler has no barrier, at which the other hosts would wait for one that has failed.
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        return handler.restore(epath.Path(path), args=ocp.args.PyTreeRestore(abstract_tree, restore_args=restore_args))


def _verify_item(path: Path, record: Mapping[str, Any], item: str, tree: Any) -> None:
    """Raises `DamagedCheckpoint` if a restored item does not match the record's checksums. All hosts must call it."""
    if expected := recorded_sums(record, item):
        for name, found in _sums(tree).items():
            if found.total != expected[name].total:
                raise DamagedCheckpoint(path, f"the checksum of {name} in {item} is wrong")
    elif item in record.get("checksums", {}) and item_sum(tree) != record["checksums"][item]:  # version 0.1
        raise DamagedCheckpoint(path, f"the checksum of {item} is wrong")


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
    """Returns an error's message without the source lines that TensorStore appends, or the spec that Orbax does."""
    return re.split(r"\n| \[source| \[tensorstore|\. See full", str(error).strip())[0][:400]
