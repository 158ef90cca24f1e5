"""Weights that are computed from stored ones, a matrix at a time: merged, rounded, dequantized or pruned."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..kernels.quant_formats import Format
from ..layers.lora import Lora, rows_name
from ..layers.parameters import Spec
from ..layers.quantized import dequantize_on_host, quantize_on_host
from .mapping import Index, Weights, read_stack

FLOAT32 = np.dtype("float32")


@dataclasses.dataclass(frozen=True)
class Derived:
    """`Weights` in which `matrix(name, index along the stacked axes)` gives those of `changed`, and `base` the rest."""

    base: Weights
    changed: Mapping[str, Spec]
    matrix: Callable[[str, Index], np.ndarray]
    stored_as: np.dtype | None = FLOAT32  # the dtype of an export, for all weights; None keeps the base's

    def dtype(self, name: str) -> np.dtype:
        return self.base.dtype(name) if self.stored_as is None else self.stored_as

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        if name not in self.changed:
            return self.base.read(name, index, dtype)

        def piece(at: tuple[int, ...]) -> np.ndarray:
            return self.matrix(name, tuple(slice(each, each + 1) for each in at))

        return read_stack(shape := self.changed[name].shape, len(shape) - 2, piece, index, dtype)


@dataclasses.dataclass(frozen=True)
class Overlaid:
    """`top`'s weights for `names`, and otherwise `base`'s, some of them under `other_names`."""

    top: Weights
    names: frozenset[str]
    base: Weights
    other_names: Mapping[str, str]

    def dtype(self, name: str) -> np.dtype:
        return self.top.dtype(name) if name in self.names else self.base.dtype(self.other_names.get(name, name))

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        if name in self.names:
            return self.top.read(name, index, dtype)
        return self.base.read(self.other_names.get(name, name), index, dtype)


def matrix_of(weights: Weights, name: str, at: Index, dtype: np.dtype = FLOAT32) -> np.ndarray:
    array = weights.read(name, at, dtype)
    return array.reshape(array.shape[-2:])


def rounded(weights: Weights, specs: Mapping[str, Spec], formats: Mapping[str, Format]) -> Weights:
    """The values that the weights have once they are quantized."""

    def matrix(name: str, at: Index) -> np.ndarray:
        plain = matrix_of(weights, name, at)
        return dequantize_on_host(quantize_on_host(plain, formats[name]), formats[name], plain.shape[1])

    return Derived(weights, {name: specs[name] for name in formats}, matrix)


def dequantized(stored: Weights, specs: Mapping[str, Spec], formats: Mapping[str, Format]) -> Weights:
    """`stored` has a quantized weight's parts as NAME.PART."""

    def matrix(name: str, at: Index) -> np.ndarray:
        names = {part: f"{name}.{part}" for part in part_names(formats[name])}
        parts = {part: matrix_of(stored, each, at, stored.dtype(each)) for part, each in names.items()}
        return dequantize_on_host(parts, formats[name], specs[name].shape[-1])

    return Derived(stored, {name: specs[name] for name in formats}, matrix)


def part_names(format: Format) -> list[str]:
    return list(quantize_on_host(np.zeros((1, format.block), np.float32), format))


def merged(parts: Weights, specs: Mapping[str, Spec], lora: Lora, stored_as: Any) -> Weights:
    factors, tokens = lora.factors, dict(lora.tokens)

    def matrix(name: str, at: Index) -> np.ndarray:
        a, b = (matrix_of(parts, each, at) for each in factors[name])
        return matrix_of(parts, name, at) + (lora.scale * b) @ a

    with_rows = _WithRows(parts, tokens, specs["embed.weight"].shape[0])
    return Derived(with_rows, {name: specs[name] for name in factors}, matrix, np.dtype(stored_as))


@dataclasses.dataclass(frozen=True)
class _WithRows:
    """`parts`, with an adapter's rows put into the embedding and the head."""

    parts: Weights
    tokens: Mapping[str, tuple[int, ...]]
    vocab_size: int

    def dtype(self, name: str) -> np.dtype:
        return self.parts.dtype(name)

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        array = self.parts.read(name, index, dtype)
        if name not in self.tokens:
            return array
        wanted, ids = range(self.vocab_size)[index[0] if index else slice(None)], np.array(self.tokens[name])
        array, here = array.copy(), (wanted.start <= ids) & (ids < wanted.stop)
        array[ids[here] - wanted.start] = self.parts.read(rows_name(name), (slice(None), *index[1:]), dtype)[here]
        return array
