"""Reads the collectives out of a compiled program's text."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")

_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(r"(?:calls|to_apply|body|\w+_computation|branch_computations)=(%[\w.-]+|\{[^}]*\})")

Groups = tuple[tuple[int, ...], ...]  # of devices, by their places in the flattened mesh


class Array(NamedTuple):
    shape: tuple[int, ...]
    bytes: int


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str  # one of KINDS, or "between-slices"
    arrays: tuple[Array, ...]  # on one device: what it yields, or for a reduce-scatter what it takes
    runs: int  # in one run of the program
    exact: bool  # False inside a branch or a loop of unknown length, which count once
    groups: Groups | None = None  # that exchange data, or a permutation's pairs; None where the text names none

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)


class _Instruction(NamedTuple):
    type: str
    opcode: str
    operands: str
    attributes: str

    @property
    def inputs(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.operands)

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name}=[%"]?([\w.-]+)', self.attributes)
        return found[1] if found else ""


_Computation = dict[str, _Instruction]  # by name; its result is also under "ROOT"
_Known = Callable[[int], int | None]  # the value of an element of a computation's parameter, where it is a constant


def collectives(text: str) -> list[Collective]:
    """`text` is `compiled.as_text()`."""
    computations = _parse(text)
    chains: set[tuple[str, str, str]] = set()

    def walk(name: str, caller: str, runs: int, exact: bool, known: _Known) -> Iterator[Collective]:
        computation = computations[name]
        for each in (each for key, each in computation.items() if key != "ROOT"):
            kind = each.opcode.removesuffix("-done")  # the `-start` half has scratch buffers in its type
            if kind in KINDS:
                # One that is fused into its neighbours appears once in each of them.
                chain = (caller, each.attribute("channel_id"), each.attribute("chain_id"))
                if chain[2] and chain in chains:
                    continue
                chains.add(chain)
                groups = _groups((each if kind == each.opcode else computation[each.inputs[0]]).attributes)
                if kind == "reduce-scatter" == each.opcode:
                    yield Collective(kind, _operands(computation, each), runs, exact, groups)
                else:  # before TPU7x, a reduce-scatter is an all-reduce and a slice in a fusion of that name
                    fused = kind == "all-reduce" and name.startswith("all-reduce-scatter")
                    yield Collective("reduce-scatter" if fused else kind, _arrays(each.type), runs, exact, groups)
            elif kind == "send" == each.opcode and "megascale" in each.attributes:
                yield Collective("between-slices", _operands(computation, each), runs, exact)
            elif kind == "while":
                trips, inner = _loop(computations, computation, each, known)
                times = 1 if trips is None else trips
                yield from walk(each.attribute("body"), name, runs * times, exact and trips is not None, inner)
            elif kind == each.opcode:
                for callee in re.findall(r"%([\w.-]+)", " ".join(_CALLEES.findall(each.attributes))):
                    yield from walk(callee, name, runs, exact and kind != "conditional", lambda _: None)

    return list(walk("ENTRY", "", 1, True, lambda _: None))


def _parse(text: str) -> dict[str, _Computation]:
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif match := _INSTRUCTION.match(line):
            current[match[2]] = _Instruction(*match.group(3, 4, 5, 6))
            if match[1]:
                current["ROOT"] = current[match[2]]
    return computations


def _arrays(types: str) -> tuple[Array, ...]:
    found = [(int(bits or 8), tuple(map(int, filter(None, dims.split(","))))) for bits, dims in _ARRAY.findall(types)]
    return tuple(Array(shape, math.prod(shape) * bits // 8) for bits, shape in found)


def _groups(attributes: str) -> Groups | None:
    """Reads a collective's groups of devices: a list, the rows of a transposed range, or some axes of a mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d,]*\},? ?)+)\}", attributes):
        return tuple(tuple(_numbers(group)) for group in re.findall(r"\{[\d,]*\}", listed[1]))
    if compact := re.search(r"replica_groups=\[(\d+),\d+\]<=([][\d,T()]+)", attributes):
        return tuple(map(tuple, _devices(compact[2]).reshape(int(compact[1]), -1).tolist()))
    meshed = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes)
    if not meshed:
        return None
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", meshed[1])}
    places = np.arange(math.prod(sizes.values()))
    coordinates = dict(zip(sizes, np.unravel_index(places, tuple(sizes.values())), strict=True))
    # A group's members differ along the named axes. 'x':(2)4 is the factor of 4 that follows a factor of 2 in x.
    for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", meshed[3]):
        size = int(size or sizes[name])
        stride = sizes[name] // int(before or 1) // size
        coordinates[name] = coordinates[name] - coordinates[name] // stride % size * stride
    first = np.ravel_multi_index(tuple(coordinates.values()), tuple(sizes.values()))
    devices = _devices(meshed[2]) if meshed[2] else places
    return tuple(tuple(devices[first == each].tolist()) for each in np.unique(first))


def _devices(text: str) -> np.ndarray:
    """Reads a list of devices, or a range in the form [2,4]T(1,0): reshaped, transposed and flattened again."""
    if not text.startswith("["):
        return np.array(_numbers(text))
    shape, _, order = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()


def _numbers(text: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", text)]


def _operands(computation: _Computation, instruction: _Instruction) -> tuple[Array, ...]:
    return _arrays(" ".join(computation[name].type for name in instruction.inputs))


def _loop(
    computations: dict[str, _Computation], outer: _Computation, loop: _Instruction, known: _Known
) -> tuple[int | None, _Known]:
    """A loop's trip count, and the constants that it carries.

    The TPU compiler does not print the count. A scan's condition is `counter < limit`, and its counter rises by one.
    """
    start = outer[loop.inputs[0]]
    condition, body = computations[loop.attribute("condition")], computations[loop.attribute("body")]

    def initial(index: int) -> int | None:
        return _constant(outer, start.inputs[index], known) if start.opcode == "tuple" else None

    def unchanged(index: int) -> int | None:
        after = _constant(body, body["ROOT"].inputs[index], initial) if body["ROOT"].opcode == "tuple" else None
        return after if after == initial(index) else None

    if printed := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(printed[1]), unchanged
    if condition["ROOT"].attribute("direction") != "LT":
        return None, unchanged
    counter, limit = condition["ROOT"].inputs
    first, end = _constant(condition, counter, initial), _constant(condition, limit, unchanged)
    return None if first is None or end is None else max(end - first, 0), unchanged


def _constant(computation: _Computation, name: str, known: _Known) -> int | None:
    each = computation[name]
    if each.opcode in ("copy", "bitcast"):
        return _constant(computation, each.inputs[0], known)
    if each.opcode == "get-tuple-element" and computation[each.inputs[0]].opcode == "parameter":
        return known(int(each.attribute("index")))
    return int(each.operands) if each.opcode == "constant" and each.operands.isdigit() else None
