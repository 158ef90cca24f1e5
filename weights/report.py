"""Reports what each quantized format would cost a model, in bytes and in error."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..configs.base import QuantConfig
from ..layers.quantized import dequantize_on_host, quantize_on_host
from .derived import read_matrix
from .mapping import as_slices
from .model_source import ModelSource
from .selection import choose_formats


def report_formats(source: ModelSource, quant: QuantConfig, kinds: Sequence[str]) -> str:
    """Returns a table with a row for each kind of format.

    The error is ‖rounded − exact‖ / ‖exact‖ over the quantized matrices, which are read one at a time.
    """
    formats = {
        kind: choose_formats(dataclasses.replace(quant, weights=kind, int8_activations=False), source) for kind in kinds
    }
    quantized_bytes = dict.fromkeys(kinds, 0)
    squared_errors = dict.fromkeys(kinds, 0.0)
    quantized_values = other_bytes = 0
    squared_norm = 0.0
    for name, spec in source.specs.items():
        if name not in formats[kinds[0]]:
            other_bytes += math.prod(spec.shape) * source.weights.dtype(name).itemsize
            continue
        for stack_index in np.ndindex(spec.shape[:-2]):
            exact = read_matrix(source.weights, name, as_slices(stack_index))
            quantized_values += exact.size
            squared_norm += float(np.vdot(exact, exact))
            for kind in kinds:
                parts = quantize_on_host(exact, formats[kind][name])
                difference = dequantize_on_host(parts, formats[kind][name], exact.shape[1]) - exact
                quantized_bytes[kind] += sum(part.nbytes for part in parts.values())
                squared_errors[kind] += float(np.vdot(difference, difference))

    lines = [f"{'format':8}{'quantized bytes':>17}{'of float32':>12}{'model bytes':>17}{'relative error':>16}"]
    for kind, size in quantized_bytes.items():
        share = size / (4 * quantized_values or 1)
        error = math.sqrt(squared_errors[kind] / (squared_norm or 1))
        lines.append(f"{kind:8}{size:17,}{share:12.3f}{size + other_bytes:17,}{error:16.4f}")
    return "\n".join(lines)
