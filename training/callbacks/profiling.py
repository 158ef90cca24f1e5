"""Traces the steps of `log.profile`, for TensorBoard's profile tab or Perfetto."""

import re

import jax

from ...errors import UserError
from ..batches import Batch
from ..callback import Callback
from ..state import TrainState


class Profiling(Callback):
    def __init__(self, steps: str, folder: str):
        """`steps` is one step or a range, such as "10-12"."""
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", steps)
        self._steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not self._steps:
            raise UserError(f"log.profile is {steps!r}; write a step or a range of steps, such as 10-12.")
        self._folder = folder
        self._is_tracing = False

    def before_step(self, state: TrainState, batch: Batch) -> None:
        if (state.step + 1 in self._steps) == self._is_tracing:
            return
        jax.block_until_ready((state.params, state.gradient))  # so that the trace holds whole steps
        if self._is_tracing:
            self.close()
        else:
            jax.profiler.start_trace(self._folder)
            self._is_tracing = True

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
