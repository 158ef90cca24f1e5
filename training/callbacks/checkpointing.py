"""Saves a checkpoint every `checkpoint.every` steps, and at the end."""

import math
from collections.abc import Mapping

from ... import hosts
from ...configs.base import CheckpointConfig
from ...errors import UserError, suggest
from ..callback import Callback, is_due
from ..saving.saver import Saver
from ..state import TrainState
from ..step_metrics import StepMetrics
from .evaluation import Evaluation
from .logger import Logger
from .non_finite import NonFiniteCheck, check_finite_weights


class Checkpointing(Callback):
    def __init__(
        self,
        config: CheckpointConfig,
        saver: Saver,
        logger: Logger,
        evaluation: Evaluation,
        non_finite: NonFiniteCheck,
        resumed_step: int,
    ):
        self._config = config
        self._saver = saver
        self._logger = logger
        self._evaluation = evaluation
        self._non_finite = non_finite
        self._saved_step = resumed_step
        self._is_overdue = False
        self._ranks_by_evaluation = "eval_" in config.best

    def before_training(self, state: TrainState) -> None:
        if self._ranks_by_evaluation and self._evaluation.latest:
            self._score(self._evaluation.latest)  # so that a wrong checkpoint.best fails now, and not at the first save

    def after_step(self, state: TrainState, metrics: StepMetrics) -> None:
        if self._logger.latest_step == state.step and (not self._ranks_by_evaluation or "eval_loss" in metrics):
            self._score(metrics)  # likewise
        self._is_overdue = self._is_overdue or is_due(state.step, self._config.every)
        if self._is_overdue:
            self._logger.log_step(metrics)
        # Weights whose step has just failed may be ruined, and their checkpoint would push out a good one. So a save
        # that is due waits for the next finite step.
        is_safe_and_due = self._is_overdue and not self._non_finite.counts().skipped_in_a_row
        if not is_safe_and_due and not (state.finished and self._config.last):
            return
        # A machine that is being preempted has no time for an evaluation that only ranks the checkpoint.
        needs_evaluation = self._ranks_by_evaluation and "eval_loss" not in metrics
        is_hurried = needs_evaluation and any(hosts.gather(hosts.has_deferred_signal()))
        self.save(state, None if is_hurried else metrics)

    def save(self, state: TrainState, metrics: StepMetrics | None = None) -> None:
        """Begins to write a checkpoint of this step, unless it has one.

        Without `metrics` nothing is evaluated, which is quick, and the checkpoint has no rank for `checkpoint.best`.
        """
        if state.step == self._saved_step:
            return
        if metrics is not None:
            self._logger.log_step(metrics)
        check_finite_weights(state)
        if metrics is not None and self._ranks_by_evaluation:
            self._evaluation.evaluate_step(state, metrics)
        skip_counts = self._non_finite.counts()
        self._logger.flush()
        self._saver.save(state, skip_counts, score=None if metrics is None else self._score(metrics))
        self._saved_step, self._is_overdue = state.step, False

    def wait(self) -> None:
        """Waits until the latest checkpoint is whole."""
        self._saver.wait()

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        """Returns the value by which `checkpoint.best` ranks a step. Lower is better."""
        if not (name := self._config.best.removeprefix("-")):
            return None
        if name not in metrics:
            known = [each for each in metrics if "/" not in each]
            raise UserError(f"checkpoint.best: there is no {name}.{suggest(name, known)} There are {', '.join(known)}.")
        score = -metrics[name] if self._config.best.startswith("-") else metrics[name]
        return score if math.isfinite(score) else None
