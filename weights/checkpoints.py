"""Orbax checkpoints: `checkpoints/STEP/params`, and in a run `checkpoints/STEP/optimizer`."""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore

from ..errors import UserError
from .mapping import Index

CHUNK_BYTES = 32 << 20  # a read of one layer or one shard touches little else


def saved_steps(folder: Path) -> list[int]:
    """Whole checkpoints only: Orbax gives a step its plain name when everything has been written."""
    return sorted(int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdigit())


class Checkpoints:
    """Saves in the background, and restores onto any mesh."""

    def __init__(self, folder: Path, keep: int = 0):
        import orbax.checkpoint as ocp  # slow to import

        logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname or record.levelno >= 40)
        self._ocp, self._folder = ocp, folder.resolve() / "checkpoints"
        options = ocp.CheckpointManagerOptions(max_to_keep=keep or None, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, step: int, **items: Any) -> None:
        args, chunks = self._ocp.args, self._ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES)
        trees = {name: args.PyTreeSave(tree, jax.tree.map(lambda _: chunks, tree)) for name, tree in items.items()}
        self._manager.save(step, args=args.Composite(**trees), force=True)

    def restore(self, step: int, **like: Any) -> dict[str, Any]:
        """Each keyword gives an item's shapes, dtypes and shardings."""
        args, restore_args = self._ocp.args, self._ocp.checkpoint_utils.construct_restore_args
        trees = {name: args.PyTreeRestore(tree, restore_args=restore_args(tree)) for name, tree in like.items()}
        try:
            return dict(self._manager.restore(step, args=args.Composite(**trees)).items())
        except Exception as error:  # Orbax wraps whatever its storage raises in a bare Exception
            raise _damaged(self._folder / str(step), error) from error

    def close(self) -> None:
        """Waits for a save in progress."""
        self._manager.close()


class CheckpointWeights:
    """The `Weights` of one checkpoint. Orbax reads whole arrays, so this opens its store directly to read parts."""

    def __init__(self, folder: Path, step: int):
        self._folder = folder.resolve() / "checkpoints" / str(step)
        self._context = tensorstore.Context()

    def dtype(self, name: str) -> np.dtype:
        return self._open(name).dtype.numpy_dtype

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        try:
            return self._open(name)[index].read().result().astype(dtype, copy=False)
        except ValueError as error:
            raise _damaged(self._folder, error) from error

    def _open(self, name: str) -> tensorstore.TensorStore:
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{self._folder}/params/"}, "path": name}
        try:
            return tensorstore.open({"driver": "zarr", "kvstore": store}, read=True, context=self._context).result()
        except ValueError as error:
            raise _damaged(self._folder, error) from error


def _damaged(folder: Path, error: Exception) -> UserError:
    cause = str(error).strip().partition("\n")[0][:200]
    return UserError(f"The checkpoint {folder} cannot be read ({cause}). Move it away to use the one before it.")
