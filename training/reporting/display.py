"""Shows a run's metrics on the terminal."""

import datetime
import json
import math
import statistics
import sys
from collections import deque
from collections.abc import Sequence

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ... import hosts
from ...configs.base import LogConfig
from ...errors import UserError, suggest
from ..step_metrics import MetricLine
from .metrics import finite_or_null, step_of


class Display:
    """Shows each line of metrics as `log.display` says: in a progress bar, as text, as JSON, or not at all."""

    def __init__(self, config: LogConfig, start: int, steps: int | None, objective_metrics: Sequence[str]):
        """The run goes from step `start` to `steps`. `objective_metrics` are shown unless `log.shown` names others."""
        self._steps = steps
        self._mode = _choose_mode(config)
        self._requested = [name.strip() for name in config.shown.split(",") if name.strip()]
        self._shown = self._requested or ["loss", *objective_metrics, "tokens_per_second"]
        self._recent_step_seconds: deque[float] = deque(maxlen=20)
        self._bar: Progress | None = None
        if self._mode == "bar":
            description = TextColumn("{task.description}", markup=False)
            self._bar = Progress(MofNCompleteColumn(), BarColumn(12), description, refresh_per_second=1)
            self._task = self._bar.add_task("compiling", total=steps, completed=start)
            self._bar.start()

    def show(self, line: MetricLine) -> None:
        """Shows the metrics of a training step or of an evaluation."""
        if hosts.has_deferred_signal():  # Ctrl-C may also have ended a program that reads this output
            hosts.redirect_broken_pipes()
        seconds_left = None
        if "step" in line:
            self._check_requested(line)
            self._recent_step_seconds.append(line["step_seconds"])
            if self._steps:
                step_seconds = statistics.median_low(self._recent_step_seconds)  # this ignores steps that compiled
                seconds_left = math.ceil(step_seconds * (self._steps - step_of(line)))
        if self._mode == "json":
            _print_json(line, seconds_left)
        elif self._mode != "none":
            self._show_text(line, seconds_left)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _check_requested(self, line: MetricLine) -> None:
        for name in self._requested:
            if name not in line:
                known = list(_without_details(line))
                raise UserError(
                    f"log.shown: there is no metric {name}.{suggest(name, known)} There are {', '.join(known)}."
                )

    def _show_text(self, line: MetricLine, seconds_left: int | None) -> None:
        is_evaluation = "step" not in line
        prefix = "eval_" if is_evaluation else ""
        parts = [_format_metric(name, line[prefix + name]) for name in self._shown if prefix + name in line]
        if seconds_left is not None:
            parts.append(f"{datetime.timedelta(seconds=seconds_left)} left")
        text = "  ".join(parts)
        if is_evaluation:
            print(f"held out, after step {step_of(line)}:  {text}", flush=True)
        elif self._bar:
            self._bar.update(self._task, completed=step_of(line), description=text)
        else:
            print(f"step {step_of(line)}/{self._steps or '?'}  {text}", flush=True)


def before_and_after(evaluations: Sequence[MetricLine]) -> str:
    """Returns a table with a row for each held-out metric, and columns for the first and the last evaluation."""
    first, last = evaluations[0], evaluations[-1]
    step_0_title = "before" if last["eval_step"] else "the source"
    columns = {f"step {step_of(line)}" if line["eval_step"] else step_0_title: line for line in (first, last)}
    rows = [f"{'Held out':<24}" + "".join(f"{title:>12}" for title in columns)]
    for name in last:
        if name != "eval_step":
            values = "".join(f"{line.get(name, math.nan):>12.4f}" for line in columns.values())
            rows.append(f"  {name.removeprefix('eval_'):<22}{values}")
    return "\n".join(rows)


def _choose_mode(config: LogConfig) -> str:
    if not hosts.is_first() and not config.all_hosts:
        return "none"
    if config.display != "auto":
        return config.display
    if sys.stdout.isatty():
        return "bar"
    return "text" if "ipykernel" in sys.modules else "json"


def _print_json(line: MetricLine, seconds_left: int | None) -> None:
    values = finite_or_null(_without_details(line))
    if seconds_left is not None:
        values["seconds_left"] = seconds_left
    if hosts.count() > 1:
        values["process"] = hosts.index()
    print(json.dumps(values), flush=True)


def _without_details(line: MetricLine) -> MetricLine:
    """Leaves out the metrics of single layers, such as gradient_norm/layer_0, which only the files get."""
    return {name: value for name, value in line.items() if "/" not in name}


def _format_metric(name: str, value: float) -> str:
    return f"{value:,.0f} tokens/s" if name == "tokens_per_second" else f"{name} {value:.4g}"
