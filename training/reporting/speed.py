"""Measures a run's throughput, its MFU and its peak memory."""

import contextlib
import functools
import math
import resource
import sys
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from ...chips import peak_flops
from ...runtime import compiler_options
from ...sharding import Layout, make_layout
from ..batches import Batch
from ..program import Program
from ..step_metrics import MetricLine
from .flops import FlopCounter


class Speedometer:
    """Measures the steps between one `restart` and the next `read`."""

    def __init__(self, program: Program, lean: bool):
        """With `lean`, FLOPs and memory are not measured."""
        self._layout = program.layout
        self._count_flops = None if lean else FlopCounter(program)
        self._peak_flops = 0.0
        self.restart()

    def restart(self) -> None:
        self._start = time.perf_counter()
        self._steps = 0
        self._seconds_waited = 0.0
        self._totals = dict.fromkeys(("examples", "tokens", "computed_tokens", "tflops"), 0.0)

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields `batches`, and measures how long the host waits for each. The clock starts when the first is due."""
        if self._count_flops:  # a CPU's peak is measured, which must not overlap with loading or training
            self._peak_flops = _peak_flops(self._layout)
        self.restart()
        while True:
            asked = time.perf_counter()
            if (batch := next(batches, None)) is None:
                return
            self._seconds_waited += time.perf_counter() - asked
            yield batch

    def count(self, batch: Batch) -> None:
        """Adds a step that has trained on `batch`."""
        self._steps += 1
        self._totals["examples"] += len(batch.example_indices)
        self._totals["tokens"] += sum(batch.lengths)
        self._totals["computed_tokens"] += batch.padded_tokens
        if self._count_flops:
            self._totals["tflops"] += self._count_flops(batch.lengths, batch.layer_tokens, batch.head_tokens) / 1e12

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time of the block out of the next reading."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._start += time.perf_counter() - began

    def read(self) -> MetricLine:
        seconds = time.perf_counter() - self._start
        line = {"step_seconds": seconds / max(self._steps, 1), "data_wait": self._seconds_waited / seconds}
        line |= {f"{name}_per_second": total / seconds for name, total in self._totals.items()}
        if self._count_flops is None:
            del line["tflops_per_second"]
            return line
        return line | {"mfu": line["tflops_per_second"] * 1e12 / self._peak_flops, **_memory(self._layout)}


def _peak_flops(layout: Layout) -> float:
    """Of the whole mesh. Virtual CPU devices share their host's cores."""
    device = layout.mesh.local_devices[0]
    count = len({each.process_index for each in layout.mesh.devices.flat}) if layout.on_cpu else layout.mesh.size
    return count * (peak_flops(device.device_kind) or matmul_rate(device))


@functools.cache
def matmul_rate(device: jax.Device, size: int = 1024, repeats: int = 4) -> float:
    """FLOP/s of the fastest of a few square products, for a device that has no stated peak."""
    x = jnp.ones((size, size), jnp.float32 if device.platform == "cpu" else jnp.bfloat16, device=device)
    product = jax.jit(jnp.matmul, compiler_options=compiler_options(make_layout({}, [device])))
    best = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        product(x, x).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def _memory(layout: Layout) -> MetricLine:
    """Returns the most that any of this host's devices has held. CPUs do not say, and the process's peak serves."""
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in layout.mesh.local_devices)
    return {"peak_memory_bytes": peak or process} if peak or layout.on_cpu else {}
