"""Turns a family's table into reads of a Hugging Face checkpoint, and into the tensors of an export."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from ..errors import UserError
from ..layers.architecture import Architecture
from ..layers.decoder import Decoder
from ..layers.parameters import specs
from .family import Family, Stored
from .safetensors_io import LazyTensor

Index = tuple[slice, ...]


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
        shape = (sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])
        return shape[::-1] if self.transposed else shape

    def split(self, array: np.ndarray, name: str) -> np.ndarray:
        which = self.names.index(name)
        edges = np.cumsum([0, *(shape[0] // self.groups for shape in self.shapes)])
        array = array.T if self.transposed else array
        grouped = array.reshape(self.groups, -1, *array.shape[1:])
        return grouped[:, edges[which] : edges[which + 1]].reshape(self.shapes[which])

    def join(self, weights: Weights, dtype: np.dtype) -> np.ndarray:
        index = tuple(slice(at, at + 1) for at in self.at)
        rest = self.shapes[0][1:]
        pieces = [weights.read(name, index, dtype).reshape(self.groups, -1, *rest) for name in self.names]
        array = (np.concatenate(pieces, 1) if len(pieces) > 1 else pieces[0]).reshape(-1, *rest)
        return array.T if self.transposed else array


def links(family: Family, arch: Architecture) -> Iterator[Link]:
    ours = specs(Decoder(arch))
    table = family.tensors(arch) if callable(family.tensors) else family.tensors
    layers = [(layer, f"blocks.{n}.", (layer - run.start,)) for n, run in enumerate(arch.runs) for layer in run]
    for pattern, entry in table.items():
        stored = Stored((entry,)) if isinstance(entry, str) else entry
        places = layers if "{layer}" in pattern else [(0, "", ())]
        for (layer, prefix, at), kind in itertools.product(places, ("weight", "bias")):
            names = tuple(f"{prefix}{module}.{kind}" for module in stored.modules)
            if names[0] in ours:
                shapes = tuple(ours[name].shape[len(at) :] for name in names)
                tensor = f"{pattern.format(layer=layer)}.{kind}"
                yield Link(tensor, names, at, shapes, stored.groups, stored.transposed)


class MappedWeights:
    """The `Weights` in a Hugging Face checkpoint."""

    def __init__(self, tensors: Mapping[str, LazyTensor], family: Family, arch: Architecture, place: str):
        expected = {link.tensor: link for link in links(family, arch)}
        _check(tensors, expected, place)
        self._tensors = tensors
        self._shapes = {name: spec.shape for name, spec in specs(Decoder(arch)).items()}
        self._links: dict[str, list[Link]] = {name: [] for name in self._shapes}
        for link in expected.values():
            for name in link.names:
                self._links[name].append(link)

    def dtype(self, name: str) -> np.dtype:
        dtypes = {self._tensors[link.tensor].dtype for link in self._links[name]}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype("float32")

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        shape = self._shapes[name]
        index = (*index, *[slice(None)] * (len(shape) - len(index)))
        ranges = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        result = np.empty([len(each) for each in ranges], dtype)
        for link in self._links[name]:
            if all(at in wanted for at, wanted in zip(link.at, ranges, strict=False)):
                place = tuple(wanted.index(at) for at, wanted in zip(link.at, ranges, strict=False))
                result[place] = link.split(self._tensors[link.tensor].read(), name)[index[len(link.at) :]]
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
