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
from ..step_metrics import MetricLine
from .flops import FlopCounter


class Speedometer:
    """Measures the steps between one `restart` and the next `read`."""

    def __init__(self, layout: Layout, count_flops: FlopCounter | None):
        """Without `count_flops`, as under `log.lean`, neither FLOPs nor memory are measured."""
        self._layout = layout
        self._count_flops = count_flops
        self._peak_flops = 0.0
        self.restart()

    def restart(self) -> None:
        """Forgets the steps so far, and starts the clock again."""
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
            batch = next(batches, None)
            if batch is None:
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
            flops = self._count_flops(batch.lengths, layer_tokens=batch.layer_tokens, head_tokens=batch.head_tokens)
            self._totals["tflops"] += flops / 1e12

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time of the block out of the next reading."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._start += time.perf_counter() - began

    def read(self) -> MetricLine:
        """Returns the speed since `restart`. "data_wait" is the share of that time spent waiting for batches."""
        seconds = time.perf_counter() - self._start
        line = {"step_seconds": seconds / max(self._steps, 1), "data_wait": self._seconds_waited / seconds}
        line |= {f"{name}_per_second": total / seconds for name, total in self._totals.items()}
        if self._count_flops is None:
            del line["tflops_per_second"]
            return line
        return line | {"mfu": line["tflops_per_second"] * 1e12 / self._peak_flops, **_peak_memory(self._layout)}


def _peak_flops(layout: Layout) -> float:
    """Returns the whole mesh's peak FLOP/s. Virtual CPU devices share their host's cores, and so count as one."""
    count = len({device.process_index for device in layout.mesh.devices.flat}) if layout.on_cpu else layout.mesh.size
    first = layout.mesh.local_devices[0]
    return count * (peak_flops(first.device_kind) or matmul_rate(first))


@functools.cache
def matmul_rate(device: jax.Device, size: int = 1024, repeats: int = 4) -> float:
    """Returns the FLOP/s of the fastest of a few square matmuls. It serves for a device that has no stated peak."""
    x = jnp.ones((size, size), jnp.float32 if device.platform == "cpu" else jnp.bfloat16, device=device)
    product = jax.jit(jnp.matmul, compiler_options=compiler_options(make_layout({}, [device])))
    best = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        product(x, x).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def _peak_memory(layout: Layout) -> MetricLine:
    """Returns the most that any of this host's devices has held. On a CPU, it is the most that the process has."""
    process_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    device_peak = max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in layout.mesh.local_devices)
    return {"peak_memory_bytes": device_peak or process_peak} if device_peak or layout.on_cpu else {}
