"""The hooks through which everything but the step itself joins the training loop."""

from .batches import Batch
from .state import TrainState
from .step_metrics import MetricLine, StepMetrics


class Callback:
    """Subclass this, override the hooks that you need, and give an instance to `Trainer(callbacks=…)`.

    Your callbacks run before meshlm's logging, evaluation and checkpointing. So the metrics that you add are logged,
    and the weights that you change are evaluated and saved. On several hosts, every process calls every hook.
    """

    def before_training(self, state: TrainState) -> TrainState | None:
        """Called once the weights are loaded, also when a run resumes. It may return a changed state."""
        return None

    def before_step(self, state: TrainState, batch: Batch) -> None:
        """Called before `batch` is trained on. `state.step` is the number of steps before this one."""

    def after_step(self, state: TrainState, metrics: StepMetrics) -> TrainState | None:
        """Called after each step. It may add to `metrics`, and return a changed state: `state.replace(params=…)`."""
        return None

    def after_evaluation(self, state: TrainState, metrics: MetricLine) -> None:
        """Called after each evaluation, with `eval_loss` and the other held-out metrics."""

    def should_stop(self, state: TrainState) -> bool:
        """Called after each step but the last. If it returns True on any host, the run is saved and stops."""
        return False

    def close(self) -> None:
        """Called when the run ends, for whatever reason."""

    def __str__(self) -> str:
        """Returns the name by which a run's config.json and messages know this callback."""
        return type(self).__name__


def is_due(step: int, every: int) -> bool:
    """Returns whether `step` is a multiple of `every`. If `every` is 0, nothing is ever due."""
    return every > 0 and step % every == 0
