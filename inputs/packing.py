"""Packs a step's examples into microbatches whose rows are forests of prefix trees.

Sequences that begin alike store their common tokens once. A row lays its trees out depth-first, and gives each token
its `reach`, the index just past its subtree. Query i attends key j if and only if j <= i < reach[j]:

    index      0  1  2 | 3  4 | 5  6  7 | 8  9
               prompt  |chosen|rejected |another document
    position   0  1  2 | 3  4 | 3  4  5 | 0  1
    reach      8  8  8 | 5  5 | 8  8  8 |10 10

Prior work: FlashMask (arXiv 2410.01359), and prefix sharing for DPO (arXiv 2410.20305).
"""

import bisect
import collections.abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .examples import Example, Sequence

TARGETS_PER_TOKEN = 2  # a shared token predicts for each of its sequences, so a row may have more targets than tokens


class Shape(NamedTuple):
    """The capacities of a row."""

    tokens: int
    slots: int  # tokens that predict a target: the head runs on these
    targets: int

    def holds(self, need: "Shape") -> bool:
        return all(have >= want for have, want in zip(self, need, strict=True))


class Rows(NamedTuple):
    """The arrays of a row or a piece of one, or with a leading axis those of a microbatch. All are int32."""

    tokens: Any  # [tokens]
    place: Any  # [tokens]: the index in the whole row, of which this may be a piece
    position: Any  # [tokens]
    reach: Any  # [tokens]
    rope_length: Any  # [tokens]
    tag: Any  # [tokens]: a hash of the token and all before it, which seeds its dropout
    slot_index: Any  # [slots], into the tokens
    target_slot: Any  # [targets], into the slots
    target_token: Any  # [targets]
    target_sequence: Any  # [targets]: example × sequences per example + which of them; -1 is padding


@dataclasses.dataclass(frozen=True, order=True)
class _Path:
    """A sequence as a path in a tree. Sorting paths puts them in depth-first order."""

    tree: tuple[int, int]  # only paths with the same value share tokens; the first number is the RoPE length
    key: bytes
    number: int
    inputs: np.ndarray = dataclasses.field(compare=False)  # the tokens before the last target: no others matter
    predictors: np.ndarray = dataclasses.field(compare=False)  # the positions that predict a target
    targets: np.ndarray = dataclasses.field(compare=False)
    documents: tuple[tuple[int, int], ...] = dataclasses.field(compare=False)  # of a joined row: start, RoPE length

    def shared(self, other: "_Path") -> int:
        if self.tree != other.tree:
            return 0
        length = min(len(self.inputs), len(other.inputs))
        differ = np.flatnonzero(self.inputs[:length] != other.inputs[:length])
        return int(differ[0]) if differ.size else length


@dataclasses.dataclass(frozen=True)
class _Forest:
    paths: tuple[_Path, ...] = ()
    tokens: int = 0
    targets: int = 0

    def plus(self, path: _Path) -> "_Forest":
        at = bisect.bisect(self.paths, path)
        shared = max((path.shared(other) for other in self.paths[max(at - 1, 0) : at + 1]), default=0)
        paths = (*self.paths[:at], path, *self.paths[at:])
        return _Forest(paths, self.tokens + len(path.inputs) - shared, self.targets + len(path.targets))

    def lay_out(self) -> Rows:
        tokens, position, reach, rope_length, tag = np.zeros((5, self.tokens), np.int32)
        targets = [np.zeros((3, 0), np.int32)]
        indices, end = np.zeros(0, np.int32), 0  # where the previous path's tokens lie, and the first free index
        for number, path in enumerate(self.paths):
            shared = path.shared(self.paths[number - 1]) if number else 0
            new = np.arange(end, end + len(path.inputs) - shared, dtype=np.int32)
            indices, end = np.concatenate([indices[:shared], new]), end + len(new)
            tokens[new], position[new], rope_length[new] = path.inputs[shared:], new - end + len(indices), path.tree[0]
            reach[indices], tag[new] = end, _hashes(path.inputs)[shared:]
            for (start, length), (stop, _) in itertools.pairwise([*path.documents, (len(new), 0)]):
                if (part := new[start:stop]).size:
                    position[part], reach[part], rope_length[part] = part - part[0], part[-1] + 1, length
            targets.append(np.stack([indices[path.predictors], path.targets, np.full_like(path.targets, path.number)]))
        target_index, target_token, target_sequence = np.concatenate(targets, axis=1)
        slot_index, target_slot = np.unique(target_index, return_inverse=True)
        per_token = tokens, np.arange(self.tokens), position, reach, rope_length, tag
        return Rows(*per_token, slot_index, target_slot, target_token, target_sequence)


def _hashes(tokens: np.ndarray) -> np.ndarray:
    """Of each prefix: a polynomial in an odd number, modulo 2⁶⁴."""
    powers = np.cumprod(np.full(len(tokens), 0x9E3779B97F4A7C15, np.uint64))
    return (np.cumsum((tokens.astype(np.uint64) + 1) * powers) >> 33).astype(np.int32)


def _cut(row: Rows, count: int) -> list[Rows]:
    """`count` pieces for ring attention. Each has an early and a late stretch, so all have equal causal work."""
    stretches = np.array_split(row.place, 2 * count)
    pieces = []
    for early, late in zip(stretches[:count], stretches[::-1], strict=False):
        place = np.concatenate([early, late])
        predictor = row.slot_index[row.target_slot]
        own = np.isin(predictor, place)
        slots = np.unique(np.searchsorted(place, predictor[own]), return_inverse=True)
        targets = row.target_token[own], row.target_sequence[own]
        pieces.append(Rows._make([*(each[place] for each in row[:6]), *slots, *targets]))
    return pieces


@dataclasses.dataclass(frozen=True)
class Microbatch:
    rows: list[Rows]  # or their pieces, in the order of the devices
    examples: list[int]  # their places in the step's batch

    @property
    def need(self) -> Shape:
        sizes = [(len(row.tokens), len(row.slot_index), len(row.target_slot)) for row in self.rows]
        return Shape(*map(max, zip(*sizes, strict=True)))

    def padded(self, shape: Shape) -> Rows:
        arrays = Rows(*(np.zeros((len(self.rows), size), np.int32) for size in field_sizes(shape)))
        arrays.place[:] = max(row.reach.max(initial=0) for row in self.rows)  # padding attends nothing
        arrays.target_sequence[:] = -1
        for number, row in enumerate(self.rows):
            for array, values in zip(arrays, row, strict=True):
                array[number, : len(values)] = values
        return arrays


def field_sizes(shape: Shape) -> Rows:
    return Rows._make([shape.tokens] * 6 + [shape.slots] + [shape.targets] * 3)


@dataclasses.dataclass(frozen=True)
class Packer:
    rows: int  # per microbatch: `turns` for each data-parallel shard
    row_tokens: int
    share_prefixes: bool = True
    rope_length: Callable[[int], int] = lambda length: 0
    cuts: int = 1  # pieces of a row, one for each device of the ring
    turns: int = 1  # rows that follow each other through a pipeline

    @property
    def pieces(self) -> int:
        return self.rows * self.cuts

    @property
    def piece_tokens(self) -> int:
        return math.ceil(self.row_tokens / self.cuts)

    def same_row(self) -> np.ndarray:
        """For each piece of a microbatch, the number of its row."""
        return np.arange(self.rows).reshape(-1, 1, self.turns).repeat(self.cuts, 1).ravel()

    def pack(self, examples: collections.abc.Sequence[Example], together: int = 1) -> list[Microbatch]:
        """Spreads the examples evenly over few microbatches. An example may span rows, but never microbatches.

        Each run of `together` examples has a common prompt, and stays in one row as far as it fits.
        """
        groups: dict[tuple[int, ...], list[_Path]] = {}
        places: tuple[int, ...] = ()
        forest = _Forest()
        for place, example in enumerate(examples):
            paths = [self._path(sequence, place * len(example) + which) for which, sequence in enumerate(example)]
            if place % together and self._fits(forest := functools.reduce(_Forest.plus, paths, forest)):
                paths, places = groups.pop(places) + paths, (*places, place)
            else:
                places, forest = (place,), functools.reduce(_Forest.plus, paths if together > 1 else [], _Forest())
            groups[places] = paths
        groups = dict(sorted(groups.items(), key=lambda item: -sum(len(path.inputs) for path in item[1])))
        paths = sorted(path for group in groups.values() for path in group)
        distinct = sum(len(path.inputs) for path in paths) - sum(map(_Path.shared, paths, paths[1:]))
        count = max(1, math.ceil(distinct / (self.rows * self.row_tokens)))
        while not (microbatches := self._spread(groups, count)):
            if count >= len(examples):
                raise ValueError(f"An example does not fit in {self.rows} row(s) of {self.row_tokens} tokens.")
            count += 1 + count // 16
        return microbatches

    def _path(self, sequence: Sequence, number: int) -> _Path:
        predictors = np.flatnonzero(sequence.trained[1:])
        inputs = sequence.tokens[: predictors[-1] + 1 if predictors.size else 0]
        edges = [] if sequence.starts is None else [*sequence.starts.tolist(), len(sequence.tokens)]
        documents = tuple((start, self.rope_length(stop - start)) for start, stop in itertools.pairwise(edges))
        tree = (self.rope_length(len(sequence.tokens)), 0 if self.share_prefixes and not documents else number + 1)
        targets = sequence.tokens.take(predictors + 1, mode="clip")
        return _Path(tree, inputs.tobytes(), number, inputs, predictors, targets, documents)

    def _spread(self, groups: dict[tuple[int, ...], list[_Path]], count: int) -> list[Microbatch] | None:
        """Puts each example, largest first, in the emptiest row; None if `count` microbatches are too few."""
        forests = [[_Forest()] * self.rows for _ in range(count)]
        load = np.zeros((count, self.rows), int)
        members: list[list[int]] = [[] for _ in range(count)]
        for places, paths in groups.items():
            microbatch = int(np.lexsort((load.sum(1), load.min(1)))[0])
            row = int(load[microbatch].argmin())
            members[microbatch] += places
            for path in paths:
                forest = forests[microbatch][row].plus(path)
                if not self._fits(forest):  # go on in another row, repeating the prompt
                    row = int(load[microbatch].argmin())
                    forest = forests[microbatch][row].plus(path)
                    if not self._fits(forest):
                        return None
                forests[microbatch][row], load[microbatch, row] = forest, max(forest.tokens, 1)
        return [Microbatch(self._pieces(rows), places) for rows, places in zip(forests, members, strict=True) if places]

    def _pieces(self, forests: list[_Forest]) -> list[Rows]:
        rows = [forest.lay_out() for forest in forests]
        if self.cuts == 1:
            return rows
        pieces = [iter(_cut(row, self.cuts)) for row in rows]
        return [next(pieces[row]) for row in self.same_row()]

    def _fits(self, forest: _Forest) -> bool:
        return forest.tokens <= self.row_tokens and forest.targets <= TARGETS_PER_TOKEN * self.row_tokens
