"""From tokenized rows to examples of at most `max_length` tokens: cut, split into windows, or joined."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .examples import Example, TokenSequence
from .readers.records import Cursor, Piece
from .trees import cut_tree

# Where an example begins: at which record, and after how many of its tokens, or of its parts if it is a tree.
Place = tuple[Cursor, int]
_LISTED_COLUMNS = 30


class Tokenized(NamedTuple):
    example: Example
    cursor: Cursor = None
    piece: Piece | None = None
    left_out: tuple[str, ...] = ()  # the row's columns that are bookkeeping
    dropped: str | None = None  # why the row gives no example


@dataclasses.dataclass
class Counts:
    rows: int = 0  # read, including those dropped
    cut: int = 0  # kept, but shortened to max_length
    dropped: dict[str, int] = dataclasses.field(default_factory=collections.Counter)  # reason -> count
    left_out: dict[str, int] = dataclasses.field(default_factory=collections.Counter)  # column -> rows

    def add(self, row: Tokenized) -> None:
        self.rows += row.piece is None or not row.piece.before
        for column in row.left_out:
            self.left_out[column] += 1
        if row.dropped:
            self.dropped[row.dropped] += 1

    def columns_left_out(self) -> str:
        more = f" and {len(self.left_out) - _LISTED_COLUMNS:,} more" if len(self.left_out) > _LISTED_COLUMNS else ""
        return f"Columns left out: {', '.join(list(self.left_out)[:_LISTED_COLUMNS])}{more}"

    def reasons(self) -> str:
        return "; ".join(f"{count:,} because {reason}" for reason, count in self.dropped.items())


class _Row:
    """Collects tokens, and gives them out in rows of `length`, of which each repeats `overlap` of the one before."""

    def __init__(self, length: int, overlap: int = 0):
        self._length, self._overlap, self._size = length, overlap, 0
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._starts: list[int] = []
        self._place: Place = (None, 0)

    def add(self, row: Tokenized, at: int) -> Iterator[tuple[Place, TokenSequence]]:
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

    def flush(self) -> Iterator[tuple[Place, TokenSequence]]:
        parts, starts = self._parts, self._starts
        self._parts, self._starts, self._size = [], [], 0
        if parts:
            tokens, trained = map(np.concatenate, zip(*parts, strict=True))
            trained[starts] = False
            if trained.any() or len(tokens) == self._length:
                yield self._place, TokenSequence(tokens, trained, np.array(starts))


def join(rows: Iterable[Tokenized], length: int, counts: Counts, skip: int = 0) -> Iterator[tuple[Place, Example]]:
    """Rows of `length` tokens; only the last may be shorter. A document that is cut goes on in the next row."""
    joined = _Row(length)
    for row in rows:
        counts.add(row)
        if not row.dropped:
            yield from ((place, (sequence,)) for place, sequence in joined.add(row, skip))
        skip = 0
    yield from ((place, (sequence,)) for place, sequence in joined.flush())


def fit(
    rows: Iterable[Tokenized], length: int, keep: str | None, bos: int | None, counts: Counts, skip: int = 0
) -> Iterator[tuple[Place, Example]]:
    """Cuts each sequence to `length`, and drops the rows that then train nothing. Without `keep`, none is cut.

    A text file becomes windows that train each token once. Each opens with `bos`, or else the token before it.
    """
    text = _Row(length, overlap=1)

    def windows(found: Iterable[tuple[Place, TokenSequence]]) -> Iterator[tuple[Place, Example]]:
        for place, window in found:
            if bos is not None:
                window.tokens[0] = bos
            yield place, (TokenSequence(window.tokens, window.trained),)

    for row in rows:
        counts.add(row)
        if not (row.piece and row.piece.follows):
            yield from windows(text.flush())
        if row.piece:
            yield from windows(text.add(row, skip))
        elif not row.dropped:
            examples = _fitted(row.example, length, keep, counts)
            yield from (((row.cursor, part), example) for part, example in enumerate(examples[skip:], skip))
        skip = 0
    yield from windows(text.flush())


def _fitted(example: Example, length: int, keep: str | None, counts: Counts) -> list[Example]:
    """Returns a row's examples, and counts it if it is cut or dropped. Only a large tree gives more than one."""
    if not any(sequence.trained.any() for sequence in example):
        counts.dropped["there is no assistant turn or text to train on"] += 1
        return []
    if all(len(sequence.tokens) <= length for sequence in example):
        return [example]
    if keep is None:
        counts.dropped[f"it is longer than data.max_length={length}"] += 1
        return []
    if len(example) == 1 and example[0].positions is not None:
        parts, is_cut = cut_tree(example[0], length, keep)
        examples: list[Example] = [(part,) for part in parts]
    else:
        examples, is_cut = [tuple(_cut(sequence, length, keep) for sequence in example)], True
    if not any(sequence.trained.any() for each in examples for sequence in each):
        untrained = "the prompt" if keep == "start" else "what follows the last answer"
        counts.dropped[f"{untrained} alone fills data.max_length={length}"] += 1
        return []
    counts.cut += is_cut
    return examples


def _cut(sequence: TokenSequence, length: int, keep: str) -> TokenSequence:
    if len(sequence.tokens) <= length:
        return sequence
    if sequence.positions is not None and (parts := cut_tree(sequence, length, keep)[0]):
        return parts[0 if keep == "start" else -1]
    kept = slice(length) if keep == "start" else slice(-length, None)
    tokens, trained = sequence.tokens[kept].copy(), sequence.trained[kept].copy()
    trained[0] = False
    return TokenSequence(tokens, trained, origin=sequence.origin)
