"""Where a run's figures go: `metrics.jsonl`, TensorBoard, and Weights & Biases."""

import contextlib
import hashlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import hosts, storage
from ...configs.base import WandbConfig
from ...errors import UserError, without_secrets
from ..step_metrics import MetricLine

log = logging.getLogger(__name__)
UPLOAD_SECONDS = 30


class Histogram(NamedTuple):
    counts: np.ndarray
    edges: np.ndarray  # one more than the counts
    total: float
    squares: float


class MetricsWriter:
    """Training lines have `loss`. Evaluation lines have `eval_step` in place of `step`, and `eval_loss`."""

    def __init__(
        self, folder: Path | None, start: int, all_hosts: bool, wandb: WandbConfig, settings: Mapping[str, Any]
    ):
        """Forgets what a stopped run logged after its checkpoint at `start`, so that each step appears once."""
        self.lines: list[MetricLine] = []
        self._sinks: list[_Files | _WandB] = []
        if folder and (hosts.is_first() or all_hosts):
            own = folder if hosts.is_first() else folder / f"process-{hosts.index()}"
            written = _lines_up_to(own / "metrics.jsonl", start) if start else []
            self.lines = [_decode(line) for line in written]
            self._sinks += (
                [_WandB(folder, wandb, settings, grouped=all_hosts, resumes=start > 0)] if wandb.project else []
            )
            self._sinks.append(_Files(own, self.lines, start))

    def write(self, line: MetricLine) -> None:
        self.lines.append(line)
        for sink in self._sinks:
            sink.write(line)

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for sink in self._sinks:
            sink.write_histograms(step, {f"weights/{name}": each for name, each in histograms.items()})

    def write_completions(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        if self._sinks and samples:
            self._sinks[-1].write_completions([{"step": step, **each} for each in samples])  # type: ignore[union-attr]

    def flush(self) -> None:
        """Call it before a checkpoint is saved: the lines up to there are never written again."""
        if self._sinks:
            self._sinks[-1].flush()  # type: ignore[union-attr]

    def close(self) -> None:
        for sink in reversed(self._sinks):
            sink.close()


class _WandB:
    def __init__(self, folder: Path, config: WandbConfig, settings: Mapping[str, Any], grouped: bool, resumes: bool):
        try:
            import wandb
        except ImportError:
            raise UserError("wandb.project is set, and that needs one more package: pip install wandb") from None
        mark = folder / f"wandb-id-{hosts.index()}"
        if not (resumes and mark.exists()):
            storage.write(mark, hashlib.sha256(f"{folder} {time.time()}".encode()).hexdigest()[:16].encode())
        name = config.name or storage.absolute(folder).name
        self._histogram = wandb.Histogram
        arguments, sys.argv = sys.argv, [without_secrets(word) for word in sys.argv]  # it records the command line
        try:
            self._run = wandb.init(
                project=config.project,
                entity=config.entity or None,
                name=name if hosts.is_first() else f"{name}-{hosts.index()}",
                group=name if grouped else None,
                id=mark.read_text(),
                resume="allow",
                config=dict(settings),
                dir=storage.scratch() if storage.is_remote(folder) else folder,
            )
        except wandb.Error as error:
            raise UserError(f"wandb.project: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        finally:
            sys.argv = arguments
        self._run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resumed run's may

    def write(self, line: MetricLine) -> None:
        self._run.log({name: value for name, value in line.items() if name != "eval_step"} | {"step": step_of(line)})

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        self._run.log(
            {"step": step} | {name: self._histogram(np_histogram=each[:2]) for name, each in histograms.items()}
        )

    def close(self) -> None:
        self._run.finish()


class _Files:
    """An object in a bucket cannot grow, so there the files are kept on the disk and copied now and then."""

    def __init__(self, folder: Path, lines: Sequence[MetricLine], start: int):
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder, self._local = folder, storage.scratch() if storage.is_remote(folder) else folder
        storage.write(self._local / "metrics.jsonl", "".join(map(_encode, lines)).encode())
        if (completions := folder / "completions.jsonl").exists():
            kept = _lines_up_to(completions, start)
            storage.write(self._local / completions.name, b"".join(line + b"\n" for line in kept))
        (self._local / "tensorboard").mkdir(exist_ok=True)
        self._text = (self._local / "metrics.jsonl").open("a", buffering=1)
        # TensorBoard's own writer has a thread, which a full disk ends with a traceback.
        events = self._local / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.meshlm"
        self._board, self._event = RecordWriter(events.open("wb", buffering=0)), event_pb2.Event
        self._add(file_version="brain.Event:2")
        # TensorBoard drops the steps from here on.
        self._add(step=start + bool(start), session_log={"status": event_pb2.SessionLog.START})
        self.upload()

    def write(self, line: MetricLine) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in line.items() if not name.endswith("step")]
        try:
            self._text.write(_encode(line))
            self._add(step=step_of(line), summary={"value": values})
        except OSError as error:
            raise OSError(f"The metrics cannot be written in {self._local}: {error}. Checkpoints are whole.") from error
        if time.monotonic() > self._uploaded + UPLOAD_SECONDS:
            self.upload()

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, (counts, edges, total, squares) in histograms.items():
            ends = {"min": edges[0], "max": edges[-1], "num": counts.sum(), "sum": total, "sum_squares": squares}
            histogram = {**ends, "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
            self._add(step=step, summary={"value": [{"tag": name, "histo": histogram}]})

    def write_completions(self, samples: Sequence[Mapping[str, Any]]) -> None:
        with (self._local / "completions.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(each, ensure_ascii=False, default=str) + "\n" for each in samples)

    def flush(self) -> None:
        """Makes the lines so far outlast a power cut, as the checkpoint that follows will."""
        for file in self._local.glob("*.jsonl"):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        self.upload()

    def upload(self) -> None:
        if self._local is not self._folder:
            storage.copy(self._local, self._folder)
        self._uploaded = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # all that is left to write is a line whose failure has been reported
            self._text.close()
        self._board.close()

    def _add(self, **fields: Any) -> None:
        self._board.write(self._event(wall_time=time.time(), **fields).SerializeToString())


def finite_or_null(line: MetricLine) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in line.items()}


def _encode(line: MetricLine) -> str:
    return json.dumps(finite_or_null(line)) + "\n"


def _lines_up_to(file: Path, last_step: int) -> list[bytes]:
    """Returns the whole lines of a JSON Lines file that belong to steps up to `last_step`.

    A kill may cut the last line short. After a power cut, any block that had not reached the disk reads as NUL bytes,
    also where a later block had.
    """
    *lines, _ = file.read_bytes().split(b"\n") if file.exists() else [b""]
    kept, damaged = [], 0
    for line in lines:
        line = line.rpartition(b"\0")[2]
        try:
            if step_of(json.loads(line)) <= last_step:
                kept.append(line)
        except (ValueError, KeyError, TypeError):
            damaged += 1
    if damaged:
        log.warning("%s has %d damaged line(s), which are dropped.", file, damaged)
    return kept


def _decode(text: bytes) -> MetricLine:
    return {name: math.nan if value is None else value for name, value in json.loads(text).items()}


def step_of(line: MetricLine) -> int:
    return int(line["step"] if "step" in line else line["eval_step"])
