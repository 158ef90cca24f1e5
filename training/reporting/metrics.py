"""Writes a run's metrics to `metrics.jsonl`, TensorBoard, and Weights & Biases."""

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
UPLOAD_SECONDS = 30  # between copies of the files to a run folder that is in a bucket


class Histogram(NamedTuple):
    counts: np.ndarray  # [bins]
    edges: np.ndarray  # [bins + 1]
    total: float  # the sum of the values
    squares: float  # the sum of their squares


class MetricsWriter:
    """Writes lines of metrics, and keeps them in `lines`.

    A training step's line has `step` and `loss`. An evaluation's line has `eval_step` and `eval_loss`.
    """

    def __init__(
        self, folder: Path | None, start: int, all_hosts: bool, wandb: WandbConfig, settings: Mapping[str, Any]
    ):
        """Opens the files in the run's `folder`. Without a folder, nothing is written.

        `start` is the step from which the run resumes, or 0. Whatever a stopped run logged after that step is dropped,
        so that each step appears once. `settings` is the config, for Weights & Biases.
        """
        self.lines: list[MetricLine] = []
        self._files: _FileSink | None = None
        self._sinks: list[_FileSink | _WandbSink] = []
        if not folder or not (hosts.is_first() or all_hosts):
            return
        host_folder = folder if hosts.is_first() else folder / f"process-{hosts.index()}"
        if start:
            self.lines = [_decode(line) for line in _lines_up_to(host_folder / "metrics.jsonl", start)]
        if wandb.project:
            self._sinks.append(_WandbSink(folder, wandb, settings, grouped=all_hosts, resumes=start > 0))
        self._files = _FileSink(host_folder, self.lines, start)
        self._sinks.append(self._files)

    def write(self, line: MetricLine) -> None:
        self.lines.append(line)
        for sink in self._sinks:
            sink.write(line)

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        """Writes histograms of weights, which are given by the weights' names."""
        for sink in self._sinks:
            sink.write_histograms(step, {f"weights/{name}": histogram for name, histogram in histograms.items()})

    def write_completions(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        """Appends samples of a step's rollout to `completions.jsonl`."""
        if self._files and samples:
            self._files.write_completions([{"step": step, **sample} for sample in samples])

    def flush(self) -> None:
        """Makes the lines so far durable. Call it before a save, since a resume never writes them again."""
        if self._files:
            self._files.flush()

    def close(self) -> None:
        for sink in reversed(self._sinks):
            sink.close()


class _WandbSink:
    """Sends metrics to Weights & Biases. The run folder keeps the run's id there, so that a resume continues it."""

    def __init__(self, folder: Path, config: WandbConfig, settings: Mapping[str, Any], grouped: bool, resumes: bool):
        try:
            import wandb
        except ImportError:
            raise UserError("wandb.project is set, and that needs one more package: pip install wandb") from None
        id_file = folder / f"wandb-id-{hosts.index()}"
        if not (resumes and id_file.exists()):
            storage.write(id_file, hashlib.sha256(f"{folder} {time.time()}".encode()).hexdigest()[:16].encode())
        name = config.name or storage.absolute(folder).name
        self._make_histogram = wandb.Histogram

        original_argv = sys.argv
        sys.argv = [without_secrets(word) for word in sys.argv]  # wandb records the command line
        try:
            self._run = wandb.init(
                project=config.project,
                entity=config.entity or None,
                name=name if hosts.is_first() else f"{name}-{hosts.index()}",
                group=name if grouped else None,
                id=id_file.read_text(),
                resume="allow",
                config=dict(settings),
                dir=storage.scratch() if storage.is_remote(folder) else folder,
            )
        except wandb.Error as error:
            raise UserError(f"wandb.project: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        finally:
            sys.argv = original_argv
        # A resumed run may repeat steps, and wandb's own step counter cannot go back.
        self._run.define_metric("*", step_metric="step")

    def write(self, line: MetricLine) -> None:
        self._run.log({name: value for name, value in line.items() if name != "eval_step"} | {"step": step_of(line)})

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        values = {
            name: self._make_histogram(np_histogram=(histogram.counts, histogram.edges))
            for name, histogram in histograms.items()
        }
        self._run.log({"step": step} | values)

    def close(self) -> None:
        self._run.finish()


class _FileSink:
    """Writes `metrics.jsonl`, `completions.jsonl` and TensorBoard's events.

    An object in a bucket cannot grow. For a run folder there, the files are kept on the local disk and copied over.
    """

    def __init__(self, folder: Path, earlier_lines: Sequence[MetricLine], start: int):
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder = folder
        self._local = storage.scratch() if storage.is_remote(folder) else folder
        storage.write(self._local / "metrics.jsonl", "".join(map(_encode, earlier_lines)).encode())
        if (folder / "completions.jsonl").exists():
            kept = _lines_up_to(folder / "completions.jsonl", start)
            storage.write(self._local / "completions.jsonl", b"".join(line + b"\n" for line in kept))
        (self._local / "tensorboard").mkdir(exist_ok=True)
        self._metrics_file = (self._local / "metrics.jsonl").open("a", buffering=1)

        # TensorBoard's EventFileWriter is not used, because a full disk ends its thread with a traceback.
        events_file = self._local / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.meshlm"
        self._events = RecordWriter(events_file.open("wb", buffering=0))
        self._make_event = event_pb2.Event
        self._write_event(file_version="brain.Event:2")
        # This event makes TensorBoard drop what earlier files have from that step on.
        self._write_event(step=start + 1 if start else 0, session_log={"status": event_pb2.SessionLog.START})
        self._upload()

    def write(self, line: MetricLine) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in line.items() if not name.endswith("step")]
        try:
            self._metrics_file.write(_encode(line))
            self._write_event(step=step_of(line), summary={"value": values})
        except OSError as error:
            raise OSError(f"The metrics cannot be written in {self._local}: {error}. Checkpoints are whole.") from error
        if time.monotonic() > self._uploaded_at + UPLOAD_SECONDS:
            self._upload()

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, histogram in histograms.items():
            fields = {
                "min": histogram.edges[0],
                "max": histogram.edges[-1],
                "num": histogram.counts.sum(),
                "sum": histogram.total,
                "sum_squares": histogram.squares,
                "bucket_limit": histogram.edges[1:].tolist(),
                "bucket": histogram.counts.tolist(),
            }
            self._write_event(step=step, summary={"value": [{"tag": name, "histo": fields}]})

    def write_completions(self, samples: Sequence[Mapping[str, Any]]) -> None:
        with (self._local / "completions.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(sample, ensure_ascii=False, default=str) + "\n" for sample in samples)

    def flush(self) -> None:
        """Makes the lines so far outlast a power cut, as the checkpoint that follows will."""
        for file in self._local.glob("*.jsonl"):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        self._upload()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # all that is left to write is a line whose failure has been reported
            self._metrics_file.close()
        self._events.close()

    def _upload(self) -> None:
        if self._local is not self._folder:
            storage.copy(self._local, self._folder)
        self._uploaded_at = time.monotonic()

    def _write_event(self, **fields: Any) -> None:
        self._events.write(self._make_event(wall_time=time.time(), **fields).SerializeToString())


def step_of(line: MetricLine) -> int:
    """Returns the step that a line belongs to, whether it is a training step's or an evaluation's."""
    return int(line["step"] if "step" in line else line["eval_step"])


def finite_or_null(line: MetricLine) -> dict[str, float | None]:
    """Returns the line with None in place of NaN and infinity, which JSON does not have."""
    return {name: value if math.isfinite(value) else None for name, value in line.items()}


def _encode(line: MetricLine) -> str:
    return json.dumps(finite_or_null(line)) + "\n"


def _decode(text: bytes) -> MetricLine:
    return {name: math.nan if value is None else value for name, value in json.loads(text).items()}


def _lines_up_to(file: Path, last_step: int) -> list[bytes]:
    """Returns the whole lines of a JSON Lines file that belong to steps up to `last_step`.

    A kill may cut the last line short. After a power cut, any block that had not reached the disk reads as NUL bytes,
    also where a later block had.
    """
    if not file.exists():
        return []
    kept = []
    damaged = 0
    for line in file.read_bytes().split(b"\n")[:-1]:
        line = line.rpartition(b"\0")[2]
        try:
            if step_of(json.loads(line)) <= last_step:
                kept.append(line)
        except (ValueError, KeyError, TypeError):
            damaged += 1
    if damaged:
        log.warning("%s has %d damaged line(s), which are dropped.", file, damaged)
    return kept
