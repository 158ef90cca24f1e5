"""Counts the steps whose loss or gradient was not finite, and stops a run that has diverged."""

import dataclasses
import logging
import math

import jax
import jax.numpy as jnp

from ...errors import UserError
from ...layers.parameters import Params
from ..callback import Callback
from ..loss_scale import MIN_LOSS_SCALE
from ..saving.saver import SkipCounts
from ..state import TrainState
from ..step_metrics import StepMetrics

log = logging.getLogger(__name__)


class Diverged(UserError):
    def __init__(self, what: str):
        super().__init__(
            f"{what}, so the run stops unsaved."
            " Use a wider model.dtype, or a lower optimizer.learning_rate with a new run_dir."
        )


class NonFiniteCheck(Callback):
    """Counts skipped steps, and stops the run after `max_skipped` in a row.

    The step itself does the skipping. All hosts see the same gradient norm, so they count alike.
    """

    def __init__(self, max_skipped: int, counts: SkipCounts):
        self._max_skipped = max_skipped
        self._counts = counts
        self._unchecked: StepMetrics | None = None  # the latest step, until someone waits for it

    def after_step(self, state: TrainState, metrics: StepMetrics) -> None:
        # The step before this one is checked, so that the devices have work to do while the host waits for it.
        self.counts()
        self._unchecked = metrics

    def counts(self) -> SkipCounts:
        """Waits for the steps so far, checks them, and returns how many were skipped."""
        metrics, self._unchecked = self._unchecked, None
        if metrics is not None:
            self._check(metrics)
        return self._counts

    def _check(self, metrics: StepMetrics) -> None:
        counts = self._counts
        if math.isfinite(float(metrics.means["gradient_norm"].total)):
            self._counts = dataclasses.replace(counts, skipped_in_a_row=0)
            return
        if math.isfinite(metrics["loss"]) and metrics.get("loss_scale", 0) > MIN_LOSS_SCALE:
            # An overflow in float16 is no failure: it is how the loss scale finds its size.
            self._counts = dataclasses.replace(counts, skipped_steps=counts.skipped_steps + 1)
            return
        in_a_row = counts.skipped_in_a_row + 1
        self._counts = SkipCounts(skipped_steps=counts.skipped_steps + 1, skipped_in_a_row=in_a_row)
        what = f"Step {metrics.step} has loss {metrics['loss']} and gradient norm {metrics['gradient_norm']}"
        if in_a_row >= self._max_skipped:
            raise Diverged(f"{what}. That makes {in_a_row} in a row (train.max_skipped)")
        log.warning("%s, and is skipped.", what)


def check_finite_weights(state: TrainState) -> None:
    """Refuses to go on with weights that are not finite. A finite gradient can still overflow a weight."""
    if not all_finite(state.params):
        raise Diverged(f"Step {state.step} leaves weights that are not finite")


@jax.jit
def all_finite(params: Params) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in params.values()]).all()
