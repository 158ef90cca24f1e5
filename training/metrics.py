"""Where a run's figures go: `metrics.jsonl`, TensorBoard and the terminal."""

import datetime
import json
import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

Line = dict[str, float]


class Metrics:
    """Training lines have `loss`. Evaluation lines have `eval_step` in place of `step`, and `eval_loss`."""

    def __init__(self, folder: Path, start: int):
        """Forgets what a stopped run logged after its checkpoint at `start`, so that each step appears once."""
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        file = folder / "metrics.jsonl"
        written = file.read_text().split("\n")[:-1] if start and file.exists() else []  # the last may be half a line
        self.lines: list[Line] = [line for line in map(json.loads, written) if _step(line) <= start]
        partial = file.with_name(".metrics.partial")
        partial.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        self._file = partial.replace(file).open("a", buffering=1)

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        self._board = EventFileWriter(str(folder / "tensorboard"), flush_secs=10)
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)  # TensorBoard drops the steps from here on
        self._board.add_event(self._event(wall_time=time.time(), step=start + bool(start), session_log=restart))

    @property
    def evaluations(self) -> list[Line]:
        return [line for line in self.lines if "eval_step" in line]

    def write(self, line: Line) -> None:
        self.lines.append(line)
        self._file.write(json.dumps(line) + "\n")
        values = [{"tag": name, "simple_value": value} for name, value in line.items() if not name.endswith("step")]
        self._board.add_event(self._event(wall_time=time.time(), step=_step(line), summary=self._summary(value=values)))

    def close(self) -> None:
        self._file.close()
        self._board.close()


class Display:
    """A progress bar on a terminal, and otherwise a line of text for each line of metrics."""

    def __init__(self, start: int, steps: int, shown: Sequence[str]):
        self._steps, self._shown = steps, ("loss", *shown)
        self._seconds: deque[float] = deque(maxlen=20)
        columns = (MofNCompleteColumn(), BarColumn(12), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, refresh_per_second=1) if sys.stdout.isatty() else None
        if self._bar:
            self._task = self._bar.add_task("compiling", total=steps, completed=start)
            self._bar.start()

    def show(self, line: Line) -> None:
        if "eval_step" in line:
            figures = "  ".join(f"{name} {line['eval_' + name]:.4f}" for name in self._shown)
            print(f"held out, after step {_step(line)}:  {figures}", flush=True)
            return
        self._seconds.append(line["step_seconds"])
        # The median ignores the steps that compiled.
        left = datetime.timedelta(seconds=math.ceil(statistics.median_low(self._seconds) * (self._steps - _step(line))))
        figures = "  ".join(f"{name} {line[name]:.{4 if name == 'loss' else 2}f}" for name in self._shown)
        text = f"{figures}  {line['tokens_per_second']:,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=_step(line), description=text)
        else:
            print(f"step {_step(line)}/{self._steps}  {text}", flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def before_and_after(evaluations: Sequence[Line]) -> str:
    first, last = evaluations[0], evaluations[-1]
    names = [name for name in last if name != "eval_step"]
    columns = ({} if first["eval_step"] else {"before": first}) | {"after": last}  # data.eval may have come later
    rows = [f"  {name[5:]:<22}" + "".join(f"{line[name]:>9.4f}" for line in columns.values()) for name in names]
    return "\n".join([f"{'Held out':<24}" + "".join(f"{title:>9}" for title in columns), *rows])


def _step(line: Line) -> int:
    return int(line["step"] if "step" in line else line["eval_step"])
