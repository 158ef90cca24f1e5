"""Writes a line of metrics every `log.every` steps, and shows it on the terminal."""

from collections.abc import Callable, Sequence

from ...configs.base import LogConfig
from ..callback import Callback, is_due
from ..reporting.display import Display
from ..reporting.metrics import MetricsWriter
from ..reporting.speed import Speedometer
from ..state import TrainState
from ..step_metrics import MetricLine, StepMetrics
from .non_finite import NonFiniteCheck


class Logger(Callback):
    """The callbacks that evaluate or save a step log it too, whatever `log.every` says."""

    def __init__(
        self,
        config: LogConfig,
        writer: MetricsWriter,
        display: Display,
        speedometer: Speedometer,
        non_finite: NonFiniteCheck,
        write_checks: Sequence[Callable[[], None]] = (),
    ):
        """Each of `write_checks` raises an error if the run must not write to its folder any more."""
        self._config = config
        self._writer = writer
        self._display = display
        self._non_finite = non_finite
        self._write_checks = write_checks
        self.speedometer = speedometer
        self.latest_step: int | None = None  # the last training step that has a line

    def after_step(self, state: TrainState, metrics: StepMetrics) -> None:
        self.speedometer.count(metrics.batch)
        if state.finished or is_due(state.step, self._config.every):
            self.log_step(metrics)

    def log_step(self, metrics: StepMetrics) -> None:
        """Waits for the step, adds its speed to `metrics`, and logs them. A step is logged only once."""
        if metrics.step == self.latest_step:
            return
        self.latest_step = metrics.step
        metrics["skipped_steps"] = self._non_finite.counts().skipped_steps
        metrics.update(self.speedometer.read())
        self.log_line(dict(metrics))
        self._writer.write_completions(metrics.step, metrics.batch.completions[: self._config.completions])
        self.speedometer.restart()

    def log_line(self, line: MetricLine) -> None:
        self._check_writable()
        self._writer.write(line)
        self._display.show(line)

    def flush(self) -> None:
        """Makes the lines so far outlast a power cut. A resume never writes those up to its checkpoint again."""
        self._check_writable()
        self._writer.flush()

    def _check_writable(self) -> None:
        for check in self._write_checks:
            check()
