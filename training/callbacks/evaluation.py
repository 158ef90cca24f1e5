"""Evaluates the held-out data before the first step, every `eval.every` steps, and after the last."""

import math
from collections.abc import Callable, Sequence

from ..callback import Callback, is_due
from ..means import Means
from ..state import TrainState
from ..step_metrics import MetricLine, StepMetrics, divide
from .logger import Logger
from .non_finite import Diverged, check_finite_weights


class Evaluation(Callback):
    def __init__(
        self,
        held_out_means: Callable[[TrainState], Means] | None,
        logger: Logger,
        every: int,
        evaluates_first: bool,
        listeners: Sequence[Callback] = (),
    ):
        """`held_out_means` is None if there is no held-out data. `listeners` get `after_evaluation`."""
        self._held_out_means = held_out_means
        self._logger = logger
        self._every = every
        self._evaluates_first = evaluates_first
        self._listeners = listeners
        self.latest: MetricLine = {}

    def before_training(self, state: TrainState) -> None:
        if self._evaluates_first:
            self.evaluate(state)

    def after_step(self, state: TrainState, metrics: StepMetrics) -> None:
        if state.finished or is_due(state.step, self._every):
            self.evaluate_step(state, metrics)

    def evaluate_step(self, state: TrainState, metrics: StepMetrics) -> None:
        """Logs the step, and adds the held-out metrics to `metrics` unless they are there already."""
        self._logger.log_step(metrics)
        if "eval_loss" not in metrics:
            check_finite_weights(state)
            metrics.update(self.evaluate(state))

    def evaluate(self, state: TrainState) -> MetricLine:
        """Logs and returns the held-out metrics. Their time does not count towards the training speed."""
        if self._held_out_means is None:
            return {}
        with self._logger.speedometer.paused():
            self.latest = {f"eval_{name}": value for name, value in divide(self._held_out_means(state)).items()}
            if not math.isfinite(loss := self.latest["eval_loss"]):
                raise Diverged(f"After step {state.step} the held-out loss is {loss}")
            self._logger.log_line({"eval_step": state.step} | self.latest)
            for listener in self._listeners:
                listener.after_evaluation(state, dict(self.latest))
        return self.latest
