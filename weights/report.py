"""What each quantized format would cost a model, in bytes and in error."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..configs.base import QuantConfig
from ..layers.quantized import dequantize_on_host, quantize_on_host
from .derived import matrix_of
from .selection import choose_formats
from .sources import ModelSource


def report_formats(source: ModelSource, quant: QuantConfig, kinds: Sequence[str]) -> str:
    """A table. The error is ‖rounded − exact‖ / ‖exact‖ over the quantized matrices, which are read one at a time."""
    formats = {
        kind: choose_formats(dataclasses.replace(quant, weights=kind, int8_activations=False), source) for kind in kinds
    }
    sizes, errors = dict.fromkeys(kinds, 0), dict.fromkeys(kinds, 0.0)
    count, square, rest = 0, 0.0, 0
    for name, spec in source.specs.items():
        if name not in formats[kinds[0]]:
            rest += math.prod(spec.shape) * source.weights.dtype(name).itemsize
            continue
        for at in np.ndindex(spec.shape[:-2]):
            exact = matrix_of(source.weights, name, tuple(slice(each, each + 1) for each in at))
            count, square = count + exact.size, square + float(np.vdot(exact, exact))
            for kind in kinds:
                parts = quantize_on_host(exact, formats[kind][name])
                difference = dequantize_on_host(parts, formats[kind][name], exact.shape[1]) - exact
                sizes[kind] += sum(part.nbytes for part in parts.values())
                errors[kind] += float(np.vdot(difference, difference))
    lines = [f"{'format':8}{'quantized bytes':>17}{'of float32':>12}{'model bytes':>17}{'relative error':>16}"]
    for kind, size in sizes.items():
        error = math.sqrt(errors[kind] / (square or 1))
        lines.append(f"{kind:8}{size:17,}{size / (4 * count or 1):12.3f}{size + rest:17,}{error:16.4f}")
    return "\n".join(lines)
