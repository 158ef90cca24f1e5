"""What is measured of a run beside its losses: speed, memory, the weights' distributions and a profile."""

import contextlib
import functools
import math
import re
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import UserError
from ..layers.parameters import Params
from ..runtime import compiler_options
from ..sharding import Layout, make_layout
from .chips import peak_flops
from .feed import Work
from .flops import FlopCounter
from .metrics import Histogram, Line
from .program import Program

BINS = 64


class Speedometer:
    """Covers the time from one `restart` to the next `read`."""

    def __init__(self, program: Program, lean: bool):
        self._program, self._flops = program, None if lean else FlopCounter(program)
        self._peak = 0.0 if lean else _peak_flops(program.layout)
        self.restart()

    def restart(self) -> None:
        self._since, self._steps, self._waited = time.perf_counter(), 0, 0.0
        self._counts = dict.fromkeys(("examples", "tokens", "computed_tokens", "tflops"), 0.0)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time of the block out of the next reading."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._since += time.perf_counter() - began

    def timed(self, works: Iterator[Work]) -> Iterator[Work]:
        """Counts each step's work, and the time that it was waited for."""
        while True:
            asked = time.perf_counter()
            if (work := next(works, None)) is None:
                return
            self._steps, self._waited = self._steps + 1, self._waited + time.perf_counter() - asked
            amounts = (
                len(work.numbers),
                work.tokens,
                work.computed_tokens,
                self._flops(work.lengths, *work.distinct) / 1e12 if self._flops else 0,
            )
            self._counts = {
                name: count + more for (name, count), more in zip(self._counts.items(), amounts, strict=True)
            }
            yield work

    def read(self) -> Line:
        seconds = time.perf_counter() - self._since
        line = {"step_seconds": seconds / max(self._steps, 1), "data_wait": self._waited / seconds}
        line |= {f"{name}_per_second": count / seconds for name, count in self._counts.items()}
        if self._flops is None:
            del line["tflops_per_second"]
            return line
        return line | {"mfu": line["tflops_per_second"] * 1e12 / self._peak, **_memory(self._program.layout)}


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


def _memory(layout: Layout) -> Line:
    """Returns the most that any of this host's devices has held. CPUs do not say, and the process's peak serves."""
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in layout.mesh.local_devices)
    return {"peak_memory_bytes": peak or process} if peak or layout.on_cpu else {}


def histograms(params: Params, layout: Layout) -> dict[str, Histogram]:
    """Over all layers of each weight."""
    counted = jax.device_get({name: _counter(layout)(each) for name, each in params.items()})
    return {
        name: Histogram(np.diff(below, prepend=0).round(), edges, float(total), float(squares))
        for name, (below, edges, total, squares) in counted.items()
    }


@functools.cache
def _counter(layout: Layout) -> Any:
    def count(weight: jax.Array) -> tuple[jax.Array, ...]:
        weight = weight.astype(jnp.float32)
        edges = jnp.linspace(weight.min(), weight.max(), BINS + 1)
        # Sums, where a scatter would have to gather a sharded weight.
        below = jax.lax.map(lambda edge: jnp.sum(weight <= edge, dtype=jnp.float32), edges[1:])
        return below, edges, weight.sum(), jnp.square(weight).sum()

    return jax.jit(count, out_shardings=layout.sharding())


class Profiler:
    """Traces the steps of `log.profile`, for TensorBoard's profile tab or Perfetto."""

    def __init__(self, steps: str, folder: str):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", steps)
        self._steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if steps and not self._steps:
            raise UserError(f"log.profile is {steps!r}; write a step or a range of steps, such as 10-12.")
        self._folder, self._tracing = folder, False

    def before(self, step: int, pending: Any) -> None:
        if (step in self._steps) != self._tracing:
            jax.block_until_ready(pending)
            if self._tracing:
                self.close()
            else:
                jax.profiler.start_trace(self._folder)
                self._tracing = True

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
