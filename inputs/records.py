"""What every reader yields, and what it is told."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Protocol

from ..errors import UserError

Cursor = Any  # a small JSON value from which a reader goes on; None is the beginning


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    max_row_bytes: int = 16_000_000
    separator: str = ""  # between the documents of a text file
    pieces: bool = True  # False reads a text file as one row, for a function that must see all of it


@dataclasses.dataclass(frozen=True)
class Piece:
    """The place of a record in a text file that is one document."""

    before: str = ""  # the last characters before it, so that it is tokenized as it would be in the whole
    follows: bool = False  # the record before it holds those characters
    ends: bool = True


@dataclasses.dataclass(frozen=True)
class Record:
    where: str  # the file, and the line or row
    values: dict[str, Any]
    after: Cursor = None
    plain: bool = False  # from a text file, which has no columns to map
    piece: Piece | None = None  # of a text file, which is split into windows and never cut


class Repeated(tuple[Any, ...]):
    """The differing values of columns that have one name. That is an error only where the name is used."""


class WrittenNumber(float):
    """A number from a text file. `str` gives it as it was written, so that the answer 19.90 keeps its last digit."""

    def __init__(self, text: str):
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WrittenNumber, (self._text,)


class Shard(Protocol):
    """A file, or another run of rows that is read on its own."""

    def size(self) -> int:
        """Its bytes as stored, or 0 where that is unknown."""

    def stated_rows(self) -> int | None:
        """Returns the number of rows that its metadata gives, or None where only reading them would tell."""

    def mark(self) -> bytes:
        """Something quick to find that differs for other data."""

    def blocks(self, size: int) -> list[Any]:
        """Stretches of about `size` bytes that can be read in any order; [None] if it cannot be divided."""

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        """The records of a block, or all of them, from a record's `after` on."""


def make_record(where: str, row: Any, after: Cursor = None) -> Record:
    if row is not None and not isinstance(row, dict):
        raise UserError(
            f'{where}: expected an object such as {{"text": …}}, found {json.dumps(row, default=str)[:60]}.'
        )
    return Record(where, row or {}, after)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def size_of(value: Any) -> int:
    """About the bytes that a row's values take."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return 4 * len(value) if value and isinstance(value[0], int) else sum(map(size_of, value))
    return 4


def too_large(where: str, limit: int, fix: str = "Split or remove it") -> UserError:
    return UserError(f"{where}: the row is larger than data.max_row_bytes={limit}. {fix}, or raise the limit.")
