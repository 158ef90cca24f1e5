"""The training loop.

The data gives batches, the step turns a state and a batch into the next state, and callbacks do everything else.
`run.py` puts the three together for a job.
"""

from collections.abc import Callable, Iterable, Sequence

from .batches import Batch
from .callback import Callback
from .state import TrainState
from .step_metrics import StepMetrics

TrainStep = Callable[[TrainState, Batch], tuple[TrainState, StepMetrics]]


class Loop:
    def __init__(self, state: TrainState, train_step: TrainStep, callbacks: Sequence[Callback]):
        self.state = state
        self.train_step = train_step
        self.callbacks = callbacks

    def start(self) -> None:
        """Tells the callbacks that training begins."""
        for callback in self.callbacks:
            self.state = callback.before_training(self.state) or self.state

    def run(self, batches: Iterable[Batch], should_stop: Callable[[TrainState], bool]) -> StepMetrics | None:
        """Trains on each batch in turn, until they run out or `should_stop`. Returns the latest step's metrics."""
        metrics = None
        for batch in batches:
            metrics = self.step(batch)
            if self.state.finished or should_stop(self.state):
                break
        return metrics

    def step(self, batch: Batch) -> StepMetrics:
        """Trains on one batch, and calls the callbacks around it. A callback may return a changed state."""
        for callback in self.callbacks:
            callback.before_step(self.state, batch)
        self.state, metrics = self.train_step(self.state, batch)
        for callback in self.callbacks:
            self.state = callback.after_step(self.state, metrics) or self.state
        return metrics

    def close(self) -> None:
        """Lets go of the state, so that the devices are free even if a notebook's last traceback still has the loop."""
        del self.state
