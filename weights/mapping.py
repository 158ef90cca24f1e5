"""Turns a family's table into reads of a Hugging Face checkpoint, and into the tensors of an export."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from ..errors import UserError
from ..layers.architecture import Architecture
from ..layers.decoder import Decoder
from ..layers.parameters import specs
from .family import Family, Stored
from .safetensors_io import LazyTensor

Index = tuple[slice, ...]
ADDED_HEADS = {"score": "score", "vision_embed": "vision.embed", "vision_head": "vision.head"}  # alike in all families


class Weights(Protocol):
    """Stored weights under our names. Any part of one can be read without the rest."""

    def dtype(self, name: str) -> np.dtype: ...

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Link:
    """One tensor of a checkpoint, and the pieces of our weights that it holds."""

    tensor: str
    names: tuple[str, ...]
    at: tuple[int, ...]  # the pieces' index along the stacked axes
    shapes: tuple[tuple[int, ...], ...]
    groups: int
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, rows, columns = self._matrix(self.shapes[0])
        rows = sum(self._matrix(shape)[-2] for shape in self.shapes)
        if len(self.shapes[0]) == 1:
            return (rows,)
        rows, columns = (columns, rows) if self.transposed else (rows, columns)
        return (math.prod(experts) * rows, columns)

    def split(self, array: np.ndarray, name: str) -> np.ndarray:
        """The piece of our weight `name`: a view of `array`, unless rows of several groups have to be collected."""
        which = self.names.index(name)
        *experts, _, columns = self._matrix(self.shapes[which])
        edges = np.cumsum([0, *(self._matrix(shape)[-2] // self.groups for shape in self.shapes)])
        if self.transposed:
            array = array.reshape(*experts, columns, -1).swapaxes(-1, -2)
        grouped = array.reshape(*experts, self.groups, -1, columns)
        return grouped[..., edges[which] : edges[which + 1], :].reshape(self.shapes[which])

    def join(self, weights: Weights, dtype: np.dtype) -> np.ndarray:
        index = tuple(slice(at, at + 1) for at in self.at)
        *experts, _, columns = self._matrix(self.shapes[0])
        pieces = [weights.read(name, index, dtype).reshape(*experts, self.groups, -1, columns) for name in self.names]
        array = (np.concatenate(pieces, -2) if len(pieces) > 1 else pieces[0]).reshape(*experts, -1, columns)
        return (array.swapaxes(-1, -2) if self.transposed else array).reshape(self.shape)

    @staticmethod
    def _matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
        """A vector counts as a matrix of one column."""
        return shape if len(shape) > 1 else (*shape, 1)


def links(family: Family, arch: Architecture) -> Iterator[Link]:
    ours = specs(Decoder(arch))
    table = family.tensors(arch) if callable(family.tensors) else family.tensors
    layers = [(layer, f"blocks.{n}.", (layer - run.start,)) for n, run in enumerate(arch.runs) for layer in run]
    for pattern, entry in {**table, **ADDED_HEADS}.items():
        stored = Stored((entry,)) if isinstance(entry, str) else entry
        places = layers if "{layer}" in pattern else [(0, "", ())]
        experts = range(arch.experts.count) if "{expert}" in pattern and arch.experts else [None]
        kinds = {"weight": stored.suffix, "bias": ".bias"}
        for (layer, prefix, at), expert, kind in itertools.product(places, experts, kinds):
            names = tuple(f"{prefix}{module}.{kind}" for module in stored.modules)
            if names[0] in ours:
                index = at if expert is None else (*at, expert)
                shapes = tuple(ours[name].shape[len(index) :] for name in names)
                tensor = pattern.format(layer=layer, expert=expert) + kinds[kind]
                yield Link(tensor, names, index, shapes, stored.groups, stored.transposed)


class MappedWeights:
    """The `Weights` in a Hugging Face checkpoint."""

    def __init__(self, tensors: Mapping[str, LazyTensor], family: Family, arch: Architecture, place: str):
        expected = {link.tensor: link for link in links(family, arch)}
        _check(tensors, expected, place)
        self._tensors = tensors
        self._shapes = {name: spec.shape for name, spec in specs(Decoder(arch)).items()}
        self._links: dict[str, dict[tuple[int, ...], Link]] = {name: {} for name in self._shapes}
        for link in expected.values():
            for name in link.names:
                self._links[name][link.at] = link

    def dtype(self, name: str) -> np.dtype:
        dtypes = {self._tensors[link.tensor].dtype for link in self._links[name].values()}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype("float32")

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        def piece(at: tuple[int, ...]) -> np.ndarray:
            link = self._links[name][at]
            return link.split(self._tensors[link.tensor].read(), name)

        return read_stack(self._shapes[name], len(next(iter(self._links[name]))), piece, index, dtype)


def read_stack(
    shape: tuple[int, ...], depth: int, piece: Callable[[tuple[int, ...]], np.ndarray], index: Index, dtype: np.dtype
) -> np.ndarray:
    """A part of an array that exists only as pieces, one for each index along its first `depth` axes."""
    index = (*index, *[slice(None)] * (len(shape) - len(index)))
    ranges = [range(size)[part] for size, part in zip(shape, index, strict=True)]
    result = np.empty([len(each) for each in ranges], dtype)
    for place, at in zip(np.ndindex(result.shape[:depth]), itertools.product(*ranges[:depth]), strict=True):
        result[place] = piece(at)[index[depth:]]
    return result


def export_tensors(weights: Weights, family: Family, arch: Architecture, dtype: str) -> dict[str, LazyTensor]:
    """The checkpoint's tensors, each made when it is read. The dtype "auto" keeps the stored one."""
    tensors = {}
    for link in links(family, arch):
        chosen = weights.dtype(link.names[0]) if dtype == "auto" else np.dtype(dtype)
        tensors[link.tensor] = LazyTensor(link.shape, chosen, functools.partial(link.join, weights, chosen))
    return tensors


def _check(tensors: Mapping[str, LazyTensor], expected: Mapping[str, Link], place: str) -> None:
    def some(names: list[str]) -> str:
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    problems = []
    if missing := [name for name in expected if name not in tensors]:
        problems.append(f"missing tensors: {some(missing)}")
    if unexpected := [name for name in tensors if name not in expected]:
        problems.append(f"unexpected tensors: {some(unexpected)}")
    if misshapen := [
        f"{name} is {list(tensors[name].shape)} and not {list(link.shape)}"
        for name, link in expected.items()
        if name in tensors and tensors[name].shape != link.shape
    ]:
        problems.append(f"wrong shapes: {some(misshapen)}")
    if problems:
        raise UserError(f"The weights of {place} do not match its config.json:\n  " + "\n  ".join(problems))
