"""What the compiler makes of a step: its memory, its collectives, and two signs of a bad partitioning."""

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
# The compiler's warnings are about its own workings, except for those reports and its advice on flags.
_CHATTER = re.compile(rf"^W\d{{4}} [\d:.]+ (?!.*({_INVOLUNTARY}|flag_utils)).*\n", re.IGNORECASE | re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Compilation:
    peak: int  # bytes on one device
    host: int  # bytes of temporaries in host memory, per device
    collectives: list[hlo.Collective] | None  # None where the compiler refused the program as too large
    involuntary: bool  # the partitioner found no way between two shardings but through a whole copy


def compile_and_read(lowered: jax.stages.Lowered) -> Compilation:
    compiled = None
    with _copy_of_stderr() as messages:
        try:
            compiled = lowered.compile()
        except jax.errors.JaxRuntimeError as error:  # it refuses a program that is too large, and says how large
            used = re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])(?= of \S+ hbm|\) exceeds)", str(error))
            if not used:
                raise
            needed = int(float(used[1]) * 1024 ** ("KMGT".index(used[2]) + 1))
    involuntary = _INVOLUNTARY in messages.getvalue().lower()
    if compiled is None:
        return Compilation(needed, 0, None, involuntary)
    stats, text = compiled.memory_analysis(), compiled.as_text()
    assert stats is not None and text is not None
    buffers = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    peak = buffers + stats.temp_size_in_bytes + stats.generated_code_size_in_bytes
    return Compilation(peak, stats.host_temp_size_in_bytes, hlo.collectives(text), involuntary)


def gathered_whole(collectives: Sequence[hlo.Collective], params: Params) -> list[str]:
    """The stacked matrices of which some all-gather yields every layer that a device works on. It goes by shapes."""
    gathered = {array.shape for each in collectives if each.kind == "all-gather" for array in each.arrays}

    def is_more_of(shape: tuple[int, ...], weight: jax.ShapeDtypeStruct) -> bool:
        extra, shard = len(shape) - weight.ndim, weight.sharding.shard_shape(weight.shape)
        if extra < 0:
            return False
        shape = (math.prod(shape[: extra + 1]), *shape[extra + 1 :])  # a pipeline splits the layers' axis in two
        sizes = list(zip(shard, shape, weight.shape, strict=True))
        if shape[0] == 1 or shape == shard or any(size % low or top % size for low, size, top in sizes):
            return False
        # One layer's [heads, head_dim, hidden] looks like a partial gather where there are as many heads as layers.
        return all(size in (low, top) for low, size, top in sizes) or math.prod(shape) > math.prod(weight.shape[1:])

    stacked = {name: each for name, each in params.items() if name.startswith("blocks.") and each.ndim > 2}
    # One layer's experts, as they are multiplied by, can have the shape of another matrix's layers.
    for weight in (each for each in stacked.values() if each.ndim > 3):
        layer = math.prod(weight.shape[2:]) * weight.sharding.shard_shape(weight.shape)[1]
        gathered -= {shape for shape in gathered if shape[-2:] == weight.shape[-2:] and math.prod(shape) == layer}
    return [name for name, weight in stacked.items() if any(is_more_of(shape, weight) for shape in gathered)]


@contextlib.contextmanager
def _copy_of_stderr() -> Iterator[io.StringIO]:
    """The compiler writes to the file descriptor, past Python. All but its chatter is passed on afterwards."""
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
            original.write(_CHATTER.sub("", copy.getvalue()).encode())
