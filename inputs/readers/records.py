"""What every reader yields, and what it is told."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from ...errors import UserError

Cursor = Any  # a small JSON value from which a reader goes on; None is the beginning

MAX_NESTING = 100  # lists and objects inside each other, the row itself included
MAX_COLUMNS = 16_384  # as many as a spreadsheet can have
MAX_EMPTY = 1_100_000  # empty rows, or white-space characters, in a row; a spreadsheet has 1,048,576 rows
MAX_EXPANSION = 2000  # times its stored size that a compressed file may unpack to; gzip cannot pass 1,032
_FREE_EXPANSION = 2**27  # bytes that any file may unpack to
_CONTAINERS = (dict, list, tuple)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    max_row_bytes: int = 16_000_000
    separator: str = ""  # between the documents of a text file
    pieces: bool = True  # False reads a text file as one row, for a function that must see all of it
    encoding: str = ""  # of text files that are not Unicode; empty accepts only Windows-1252
    names: tuple[str, ...] = ()  # the columns that data.columns names, in lower case
    splits: bool = True  # False reads files and folders whole, as runs did that began before they had splits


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

    __slots__ = ("_text",)

    def __init__(self, text: str):
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WrittenNumber, (self._text,)


def written_number(text: str) -> float:
    """Returns a float whose `str` is `text`. That is a plain one where possible, which takes less memory."""
    return number if repr(number := float(text)) == text else WrittenNumber(text)


def merge_columns(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the values by name. Those of one name become one if they agree or are blank, and else `Repeated`."""
    if len(row := dict(pairs)) == len(pairs):
        return row
    by_name: dict[str, list[Any]] = {}
    for name, value in pairs:
        by_name.setdefault(name, []).append(value)
    for name, values in by_name.items():
        if len(values) > 1:
            differing = list({repr(value): value for value in values if not is_blank(value)}.values()) or values[:1]
            row[name] = Repeated(differing) if len(differing) > 1 else differing[0]
    return row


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
        check_nesting(row, where)
        raise UserError(
            f'{where}: expected an object such as {{"text": …}}, found {json.dumps(row, default=str)[:60]}.'
        )
    return Record(where, row or {}, after)


@contextlib.contextmanager
def errors_at(where: str) -> Iterator[None]:
    """Puts `where`, a row's file and line, before the message of any `UserError` that is raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def size_of(value: Any) -> int:
    """Returns about the bytes that a row's values take."""
    size, waiting = 0, [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, dict):
            waiting += value.values()
        elif not isinstance(value, list | Repeated):
            size += 4
        elif value and isinstance(value[0], int):
            size += 4 * len(value)
        else:
            waiting += value
    return size


def check_nesting(value: Any, where: str) -> None:
    """Refuses a value with more than `MAX_NESTING` levels, so that recursive code can take any that passes."""
    waiting = [(value, 1)] if isinstance(value, _CONTAINERS) else []
    while waiting:  # depth first, so that a list which holds itself is refused too
        value, depth = waiting.pop()
        if depth > MAX_NESTING:
            raise too_deep(where)
        inner = value.values() if isinstance(value, dict) else value
        waiting += [(each, depth + 1) for each in inner if isinstance(each, _CONTAINERS)]


def check_width(where: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"{where}: {columns:,} columns are more than the limit of {MAX_COLUMNS:,}. Remove some.")


def check_expansion(name: str, stored: int, unpacked: int) -> None:
    """Refuses a compression bomb."""
    if unpacked > max(_FREE_EXPANSION, MAX_EXPANSION * stored):
        raise UserError(
            f"{name}: it unpacks to more than {MAX_EXPANSION:,} times its size, which is the limit. If it really holds"
            " data, save it without compression."
        )


def within_limits(records: Iterable[Record]) -> Iterator[Record]:
    """Yields the records, and refuses one that is too wide or too deep, or that ends too many empty ones."""
    empty_rows = 0
    for record in records:
        check_width(record.where, len(record.values))
        check_nesting(record.values, record.where)
        empty_rows = empty_rows + 1 if all(map(is_blank, record.values.values())) else 0
        if empty_rows > MAX_EMPTY:
            raise too_empty(record.where)
        yield record


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: lists and objects are nested more than {MAX_NESTING} deep, the limit. Flatten them.")


def too_empty(where: str) -> UserError:
    return UserError(
        f"{where}: more than {MAX_EMPTY:,} empty rows or white-space characters follow each other, which is the limit."
        " Remove them."
    )


def too_large(where: str, limit: int, fix: str = "Split or remove it") -> UserError:
    return UserError(f"{where}: the row is larger than data.max_row_bytes={limit}. {fix}, or raise the limit.")
