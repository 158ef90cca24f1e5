"""Logs the histograms of the weights that `log.histograms` names."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...sharding import Layout
from ..callback import Callback, is_due
from ..reporting.metrics import Histogram, MetricsWriter
from ..state import TrainState
from ..step_metrics import StepMetrics
from .logger import Logger
from .non_finite import check_finite_weights

BINS = 64


class Histograms(Callback):
    def __init__(self, names: Sequence[str], every: int, layout: Layout, writer: MetricsWriter, logger: Logger):
        self._names = names
        self._every = every
        self._writer = writer
        self._logger = logger
        self._count = jax.jit(_count_up_to_edges, out_shardings=layout.sharding())

    def after_step(self, state: TrainState, metrics: StepMetrics) -> None:
        if state.finished or is_due(state.step, self._every):
            self._logger.log_step(metrics)
            with self._logger.speedometer.paused():
                check_finite_weights(state)
                histograms = {name: self.histogram(state.params[name]) for name in self._names}
                self._writer.write_histograms(state.step, histograms)

    def histogram(self, weight: jax.Array) -> Histogram:
        """Returns the histogram of a weight, over all of its layers."""
        cumulative, edges, total, squares = jax.device_get(self._count(weight))
        counts = np.diff(cumulative, prepend=0).round()
        return Histogram(counts=counts, edges=edges, total=float(total), squares=float(squares))


def _count_up_to_edges(weight: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the cumulative counts [BINS], the edges [BINS + 1], the values' sum, and the sum of their squares."""
    weight = weight.astype(jnp.float32)
    edges = jnp.linspace(weight.min(), weight.max(), BINS + 1)
    # A sum for each edge keeps the weight sharded, whereas a scatter would gather it.
    cumulative = jax.lax.map(lambda edge: jnp.sum(weight <= edge, dtype=jnp.float32), edges[1:])
    return cumulative, edges, weight.sum(), jnp.square(weight).sum()
