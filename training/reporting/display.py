"""A run on the terminal."""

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
    """A progress bar on a terminal, and otherwise a line of JSON for each line of metrics."""

    def __init__(self, config: LogConfig, start: int, steps: int | None, shown: Sequence[str]):
        self._steps, self._chosen = steps, [name.strip() for name in config.shown.split(",") if name.strip()]
        self._shown = self._chosen or ["loss", *shown, "tokens_per_second"]
        suited = "bar" if sys.stdout.isatty() else "text" if "ipykernel" in sys.modules else "json"
        self._kind = suited if config.display == "auto" else config.display
        if not hosts.is_first() and not config.all_hosts:
            self._kind = "none"
        self._seconds: deque[float] = deque(maxlen=20)
        columns = (MofNCompleteColumn(), BarColumn(12), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, refresh_per_second=1) if self._kind == "bar" else None
        if self._bar:
            self._task = self._bar.add_task("compiling", total=steps, completed=start)
            self._bar.start()

    def show(self, line: MetricLine) -> None:
        if hosts.has_deferred_signal():
            hosts.leave_broken_pipes()
        left = None
        if "step" in line:
            if unknown := next((name for name in self._chosen if name not in line), None):
                names = [name for name in line if "/" not in name]
                raise UserError(
                    f"log.shown: there is no {unknown}.{suggest(unknown, names)} There are {', '.join(names)}."
                )
            self._seconds.append(line["step_seconds"])
            if self._steps:  # the median ignores the steps that compiled
                left = math.ceil(statistics.median_low(self._seconds) * (self._steps - step_of(line)))
        if self._kind == "json":
            more = ({} if left is None else {"seconds_left": left}) | (
                {"process": hosts.index()} if hosts.count() > 1 else {}
            )
            print(json.dumps(finite_or_null({name: line[name] for name in line if "/" not in name}) | more), flush=True)
        elif self._kind != "none":
            self._show_text(line, left)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _show_text(self, line: MetricLine, left: int | None) -> None:
        prefix = "" if "step" in line else "eval_"
        figures = [_figure(name, line[prefix + name]) for name in self._shown if prefix + name in line]
        text = "  ".join(figures + ([] if left is None else [f"{datetime.timedelta(seconds=left)} left"]))
        if prefix:
            print(f"held out, after step {step_of(line)}:  {text}", flush=True)
        elif self._bar:
            self._bar.update(self._task, completed=step_of(line), description=text)
        else:
            print(f"step {step_of(line)}/{self._steps or '?'}  {text}", flush=True)


def _figure(name: str, value: float) -> str:
    return f"{value:,.0f} tokens/s" if name == "tokens_per_second" else f"{name} {value:.4g}"


def before_and_after(evaluations: Sequence[MetricLine]) -> str:
    first, last = evaluations[0], evaluations[-1]
    names = [name for name in last if name != "eval_step"]
    start = "before" if last["eval_step"] else "the source"
    columns = {f"step {step_of(line)}" if line["eval_step"] else start: line for line in (first, last)}
    rows = [
        f"  {name[5:]:<22}" + "".join(f"{line.get(name, math.nan):>12.4f}" for line in columns.values())
        for name in names
    ]
    return "\n".join([f"{'Held out':<24}" + "".join(f"{title:>12}" for title in columns), *rows])
