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
import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .examples import Example, TokenSequence
from .tokenizer.chat_template import common_length
from .trees import branches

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


class _Branches(NamedTuple):
    """For each token of a tree, as indices within that tree."""

    position: np.ndarray
    parent: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, tree: TokenSequence) -> "_Branches":
        assert tree.positions is not None
        count, depth = len(tree.tokens), 0
        parent, reach, path = np.arange(count) - 1, np.full(count, count), np.zeros(count, int)
        for start, stop in branches(tree):
            fork = int(tree.positions[start])
            reach[path[fork:depth]] = start
            parent[start], depth = path[fork - 1], fork + stop - start
            path[fork:depth] = np.arange(start, stop)
        return cls(tree.positions, parent, reach)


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
    branches: "_Branches | None" = dataclasses.field(compare=False)  # of a sequence that is a tree itself

    def shared(self, other: "_Path") -> int:
        return common_length(self.key, other.key) // self.inputs.itemsize if self.tree == other.tree else 0


class _Forest:
    """The paths of a row, in depth-first order."""

    def __init__(self, paths: Iterable[_Path] = ()):
        self.paths: list[_Path] = []
        self.tokens = self.targets = 0
        for path in paths:
            self.add(path)

    def add(self, path: _Path, capacity: float = math.inf) -> bool:
        """Adds the path and returns True, unless the row would then need more than `capacity` tokens."""
        at = bisect.bisect(self.paths, path)
        shared = max((path.shared(other) for other in self.paths[max(at - 1, 0) : at + 1]), default=0)
        tokens, targets = self.tokens + len(path.inputs) - shared, self.targets + len(path.targets)
        if tokens > capacity or targets > TARGETS_PER_TOKEN * capacity:
            return False
        self.paths.insert(at, path)
        self.tokens, self.targets = tokens, targets
        return True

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
            if tree := path.branches:  # it shares no token with another path
                count = len(new)
                position[new], reach[new] = tree.position[:count], end - count + np.minimum(tree.reach[:count], count)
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
class PackedExamples:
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

    def pack(self, examples: collections.abc.Sequence[Example], together: int = 1) -> list[PackedExamples]:
        """Spreads the examples evenly over few microbatches. An example may span rows, but never microbatches.

        Each run of `together` examples has a common prompt, and stays in one row as far as it fits.
        """
        groups: dict[tuple[int, ...], list[_Path]] = {}
        places: tuple[int, ...] = ()
        forest = _Forest()
        for place, example in enumerate(examples):
            paths = [self._path(sequence, place * len(example) + which) for which, sequence in enumerate(example)]
            if place % together and all(forest.add(path, self.row_tokens) for path in paths):
                paths, places = groups.pop(places) + paths, (*places, place)
            else:
                places, forest = (place,), _Forest(paths if together > 1 else [])
            groups[places] = paths
        groups = dict(sorted(groups.items(), key=lambda item: -sum(len(path.inputs) for path in item[1])))
        paths = sorted(path for group in groups.values() for path in group)
        distinct = sum(len(path.inputs) for path in paths) - sum(map(_Path.shared, paths, paths[1:]))
        count = max(1, math.ceil(distinct / (self.rows * self.row_tokens)))
        while isinstance(microbatches := self._spread(groups, count), float):
            if count >= len(examples):
                raise ValueError(f"An example does not fit in {self.rows} row(s) of {self.row_tokens} tokens.")
            # Paths that lie apart share less, so `distinct` can be far too low.
            count = min(max(count + 1 + count // 16, int(count / max(microbatches, 0.5))), len(examples))
        return microbatches

    def _path(self, sequence: TokenSequence, number: int) -> _Path:
        trained = np.flatnonzero(sequence.trained[1:]) + 1
        own_tree = None if sequence.positions is None else _Branches.of(sequence)
        predictors = own_tree.parent[trained] if own_tree else trained - 1
        inputs = sequence.tokens[: predictors.max(initial=-1) + 1]
        edges = [] if sequence.starts is None else [*sequence.starts.tolist(), len(sequence.tokens)]
        documents = tuple((start, self.rope_length(stop - start)) for start, stop in itertools.pairwise(edges))
        length = int(own_tree.position.max()) + 1 if own_tree else len(sequence.tokens)
        shares = self.share_prefixes and not documents and not own_tree
        tree = (self.rope_length(length), 0 if shares else number + 1)
        targets = sequence.tokens.take(trained, mode="clip")
        return _Path(tree, inputs.tobytes(), number, inputs, predictors, targets, documents, own_tree)

    def _spread(self, groups: dict[tuple[int, ...], list[_Path]], count: int) -> list[PackedExamples] | float:
        """Puts each example, largest first, in the emptiest row.

        If `count` microbatches are too few, it returns the share of the tokens that they held.
        """
        forests = [[_Forest() for _ in range(self.rows)] for _ in range(count)]
        loads = np.zeros((count, self.rows), int)
        members: list[list[int]] = [[] for _ in range(count)]
        emptiest = [(0, 0, microbatch) for microbatch in range(count)]  # a heap, by the emptiest row and then by all
        for done, (places, paths) in enumerate(groups.items()):
            microbatch = emptiest[0][2]
            load, rows = loads[microbatch], forests[microbatch]
            row = int(load.argmin())
            members[microbatch] += places
            for path in paths:
                if not rows[row].add(path, self.row_tokens):  # go on in another row, repeating the prompt
                    row = int(load.argmin())
                    if not rows[row].add(path, self.row_tokens):
                        sizes = [sum(len(path.inputs) for path in group) for group in groups.values()]
                        return sum(sizes[:done]) / sum(sizes)
                load[row] = max(rows[row].tokens, 1)
            heapq.heapreplace(emptiest, (int(load.min()), int(load.sum()), microbatch))
        return [
            PackedExamples(self._pieces(rows), places) for rows, places in zip(forests, members, strict=True) if places
        ]

    def _pieces(self, forests: list[_Forest]) -> list[Rows]:
        rows = [forest.lay_out() for forest in forests]
        if self.cuts == 1:
            return rows
        pieces = [iter(_cut(row, self.cuts)) for row in rows]
        return [next(pieces[row]) for row in self.same_row()]
