"""Runs the callbacks of `train.callbacks`, and keeps their mistakes out of the run's checkpoints."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from ...configs.base import Config
from ...errors import UserError
from ..batches import Batch
from ..callback import Callback
from ..state import TrainState
from ..step_metrics import MetricLine, StepMetrics


def make_callbacks(config: Config) -> list[Callback]:
    """Returns the callbacks of `train.callbacks`. An entry may also be a function that builds one from the config."""
    callbacks = []
    for entry in config.train.callbacks:
        is_builder = callable(entry) and not isinstance(entry, Callback | type)
        callback = entry(config) if is_builder else entry
        if not isinstance(callback, Callback):
            raise UserError(
                f"train.callbacks holds {str(entry)[:60]!r}. Each entry must be an instance of a subclass of"
                " meshlm.Callback, or a function from the config to one. Only a recipe or the Python API can give it."
            )
        callbacks.append(callback)
    return callbacks


class UserCallback(Callback):
    """Calls a user's callback, checks any state that it returns, and notes whether it has raised an error."""

    def __init__(self, callback: Callback):
        self._callback = callback
        self.has_failed = False
        self.may_stop = getattr(callback.should_stop, "__func__", None) is not Callback.should_stop

    def before_training(self, state: TrainState) -> TrainState | None:
        with self._noting_failure():
            return self._checked(self._callback.before_training(state), state)

    def before_step(self, state: TrainState, batch: Batch) -> None:
        with self._noting_failure():
            self._callback.before_step(state, batch)

    def after_step(self, state: TrainState, metrics: StepMetrics) -> TrainState | None:
        with self._noting_failure():
            return self._checked(self._callback.after_step(state, metrics), state)

    def after_evaluation(self, state: TrainState, metrics: MetricLine) -> None:
        with self._noting_failure():
            self._callback.after_evaluation(state, metrics)

    def should_stop(self, state: TrainState) -> bool:
        with self._noting_failure():
            return bool(self._callback.should_stop(state))

    def close(self) -> None:
        self._callback.close()

    def __str__(self) -> str:
        return str(self._callback)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.has_failed = True
            raise

    def _checked(self, new: Any, old: TrainState) -> TrainState | None:
        """Refuses a state that the step could not take or that a resume could not read. It waits for no device."""
        if new is None or new is old:
            return None
        if not isinstance(new, TrainState):
            raise UserError(
                f"A hook of the callback {self} returned a {type(new).__name__}. Return nothing, or a state such as"
                " state.replace(params=…). To end the run, return True from should_stop."
            )
        if (new.step, new.data_position, new.finished) != (old.step, old.data_position, old.finished):
            raise UserError(f"The callback {self} changed the state's step or position, which only a step may do.")
        fields = ("params", "optimizer", "gradient", "frozen")
        return new.replace(**{name: self._like(name, getattr(new, name), getattr(old, name)) for name in fields})

    def _like(self, field: str, new: Any, old: Any) -> Any:
        """Returns the arrays `new` with the shardings of `old`, whose names, shapes and dtypes they must have."""
        if new is old:
            return old
        if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
            raise UserError(
                f"The callback {self} added entries to state.{field}, or dropped some. To change a few weights, return"
                " state.replace(params=state.params | changed)."
            )

        def place(path: Any, array: Any, before: jax.Array) -> jax.Array:
            shape, dtype = getattr(array, "shape", ()), getattr(array, "dtype", type(array).__name__)
            if (shape, dtype) != (before.shape, before.dtype):
                raise UserError(
                    f"The callback {self} changed state.{field}{jax.tree_util.keystr(path)} from {before.dtype}"
                    f" {list(before.shape)} to {dtype} {list(shape)}. Keep each array's shape and dtype."
                )
            return array if array is before else jax.device_put(array, before.sharding)

        return jax.tree.map_with_path(place, new, old)
