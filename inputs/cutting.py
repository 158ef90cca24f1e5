"""From tokenized rows to examples of at most `max_length` tokens: cut, split into windows, or joined."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .examples import Example, Sequence
from .records import Cursor, Piece

Place = tuple[Cursor, int]  # where an example begins: at which record, and after how many of its tokens


class Tokenized(NamedTuple):
    example: Example
    cursor: Cursor = None
    piece: Piece | None = None


@dataclasses.dataclass
class Counts:
    rows: int = 0  # read, including those dropped
    cut: int = 0  # kept, but shortened to max_length
    dropped: dict[str, int] = dataclasses.field(default_factory=collections.Counter)  # reason -> count

    def reasons(self) -> str:
        return "; ".join(f"{count:,} because {reason}" for reason, count in self.dropped.items())


class _Row:
    """Collects tokens, and gives them out in rows of `length`, of which each repeats `overlap` of the one before."""

    def __init__(self, length: int, overlap: int = 0):
        self._length, self._overlap, self._size = length, overlap, 0
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._starts: list[int] = []
        self._place: Place = (None, 0)

    def add(self, row: Tokenized, at: int) -> Iterator[tuple[Place, Sequence]]:
        (sequence,) = row.example
        follows = row.piece is not None and row.piece.follows
        while at < len(sequence.tokens):
            if not self._size:
                self._place = (row.cursor, at)
            if not (self._size and follows):
                self._starts.append(self._size)
            stop = min(at + self._length - self._size, len(sequence.tokens))
            self._parts.append((sequence.tokens[at:stop], sequence.trained[at:stop]))
            self._size, at = self._size + stop - at, stop
            if self._size == self._length:
                yield from self.flush()
                at -= self._overlap

    def flush(self) -> Iterator[tuple[Place, Sequence]]:
        parts, starts = self._parts, self._starts
        self._parts, self._starts, self._size = [], [], 0
        if parts:
            tokens, trained = map(np.concatenate, zip(*parts, strict=True))
            trained[starts] = False
            if trained.any() or len(tokens) == self._length:
                yield self._place, Sequence(tokens, trained, np.array(starts))


def join(rows: Iterable[Tokenized], length: int, counts: Counts, skip: int = 0) -> Iterator[tuple[Place, Example]]:
    """Rows of `length` tokens; only the last may be shorter. A document that is cut goes on in the next row."""
    joined = _Row(length)
    for row in rows:
        counts.rows += row.piece is None or not row.piece.before
        yield from ((place, (sequence,)) for place, sequence in joined.add(row, skip))
        skip = 0
    yield from ((place, (sequence,)) for place, sequence in joined.flush())


def fit(
    rows: Iterable[Tokenized], length: int, keep: str, bos: int | None, counts: Counts, skip: int = 0
) -> Iterator[tuple[Place, Example]]:
    """Cuts each sequence to `length`, and drops the rows that then train nothing.

    A text file becomes windows that train each token once. Each opens with `bos`, or else the token before it.
    """
    text = _Row(length, overlap=1)

    def windows(found: Iterable[tuple[Place, Sequence]]) -> Iterator[tuple[Place, Example]]:
        for place, window in found:
            if bos is not None:
                window.tokens[0] = bos
            yield place, (Sequence(window.tokens, window.trained),)

    for row in rows:
        counts.rows += row.piece is None or not row.piece.before
        if not (row.piece and row.piece.follows):
            yield from windows(text.flush())
        if row.piece:
            yield from windows(text.add(row, skip))
        elif not any(sequence.trained.any() for sequence in row.example):
            counts.dropped["there is no assistant turn or text to train on"] += 1
        else:
            example = tuple(_cut(sequence, length, keep) for sequence in row.example)
            if any(sequence.trained.any() for sequence in example):
                counts.cut += any(len(sequence.tokens) > length for sequence in row.example)
                yield (row.cursor, 0), example
            else:
                untrained = "the prompt" if keep == "start" else "what follows the last answer"
                counts.dropped[f"{untrained} alone fills data.max_length={length}"] += 1
        skip = 0
    yield from windows(text.flush())


def _cut(sequence: Sequence, length: int, keep: str) -> Sequence:
    if len(sequence.tokens) <= length:
        return sequence
    kept = slice(length) if keep == "start" else slice(-length, None)
    tokens, trained = sequence.tokens[kept].copy(), sequence.trained[kept].copy()
    trained[0] = False
    return Sequence(tokens, trained, origin=sequence.origin)
