"""Compiles a program, and reads its memory, its collectives, and two signs of a bad partitioning."""

import contextlib
import dataclasses
import io
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence

import jax

from ..layers.parameters import Params
from . import hlo

_INVOLUNTARY = "involuntary full rematerialization"
# The compiler's warnings are of no use to a user, except for that one and its advice on flags.
_NOISE = re.compile(rf"^W\d{{4}} [\d:.]+ (?!.*({_INVOLUNTARY}|flag_utils)).*\n", re.IGNORECASE | re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Compilation:
    peak: int  # bytes on one device
    host_bytes: int  # of temporaries in host memory, per device
    collectives: list[hlo.Collective] | None  # None where the compiler refused the program as too large
    involuntary: bool  # to go from one sharding to another, the partitioner had to make a whole copy of an array


def compile_and_read(lowered: jax.stages.Lowered) -> Compilation:
    """Compiles a program. One that the compiler refuses as too large still gets its size."""
    compiled = None
    with _copy_of_stderr() as messages:
        try:
            compiled = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            size = re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])(?= of \S+ hbm|\) exceeds)", str(error))
            if not size:
                raise
            needed = int(float(size[1]) * 1024 ** ("KMGT".index(size[2]) + 1))
    involuntary = _INVOLUNTARY in messages.getvalue().lower()
    if compiled is None:
        return Compilation(peak=needed, host_bytes=0, collectives=None, involuntary=involuntary)

    stats = compiled.memory_analysis()
    text = compiled.as_text()
    assert stats is not None and text is not None
    buffers = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return Compilation(
        peak=buffers + stats.temp_size_in_bytes + stats.generated_code_size_in_bytes,
        host_bytes=stats.host_temp_size_in_bytes,
        collectives=hlo.collectives(text),
        involuntary=involuntary,
    )


def gathered_whole(collectives: Sequence[hlo.Collective], abstract_params: Params) -> list[str]:
    """Returns the stacked matrices of which some all-gather yields all of a device's layers at once.

    FSDP should gather one layer at a time. The compiled text does not name the weights, so this goes by their shapes.
    """
    shapes = {array.shape for op in collectives if op.kind == "all-gather" for array in op.arrays}
    stacked = {
        name: weight for name, weight in abstract_params.items() if name.startswith("blocks.") and weight.ndim > 2
    }
    # One layer's experts, once they are gathered, can have the shape of another matrix's stack of layers.
    for weight in stacked.values():
        if weight.ndim > 3:
            layer_size = math.prod(weight.shape[2:]) * weight.sharding.shard_shape(weight.shape)[1]
            shapes -= {shape for shape in shapes if shape[-2:] == weight.shape[-2:] and math.prod(shape) == layer_size}
    return [name for name, weight in stacked.items() if any(_is_gathered_stack(shape, weight) for shape in shapes)]


def _is_gathered_stack(shape: tuple[int, ...], weight: jax.ShapeDtypeStruct) -> bool:
    """Returns whether `shape` can be the result of gathering several layers of `weight` [layers, ...]."""
    extra_axes = len(shape) - weight.ndim
    if extra_axes < 0:
        return False
    shape = (math.prod(shape[: extra_axes + 1]), *shape[extra_axes + 1 :])  # a pipeline splits the layers' axis in two
    shard_shape = weight.sharding.shard_shape(weight.shape)
    if shape[0] == 1 or shape == shard_shape:
        return False
    sizes = list(zip(shard_shape, shape, weight.shape, strict=True))
    if any(size % shard or whole % size for shard, size, whole in sizes):
        return False
    # One layer's [heads, head_dim, hidden] looks like a partial gather where there are as many heads as layers.
    gathers_whole_axes = all(size in (shard, whole) for shard, size, whole in sizes)
    return gathers_whole_axes or math.prod(shape) > math.prod(weight.shape[1:])


@contextlib.contextmanager
def _copy_of_stderr() -> Iterator[io.StringIO]:
    """Collects what is written to file descriptor 2, where the compiler's messages go without passing through Python.

    The copy is filled when the block ends. Then all but the compiler's noise is also written to the real stderr.
    """
    copy = io.StringIO()
    sys.stderr.flush()
    with tempfile.TemporaryFile() as file, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(file.fileno(), 2)
        try:
            yield copy
        finally:
            sys.stderr.flush()
            os.dup2(original.fileno(), 2)
            file.seek(0)
            copy.write(file.read().decode(errors="replace"))
            original.write(_NOISE.sub("", copy.getvalue()).encode())
