"""Tables as people save them: finds the header below any title, and reads CSV and TSV."""

import csv
import functools
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import UserError
from .column_names import CONTENT_COLUMNS
from .records import (
    MAX_EMPTY,
    Cursor,
    ReadOptions,
    Record,
    check_width,
    is_blank,
    merge_columns,
    too_empty,
    too_large,
)
from .text import Text

log = logging.getLogger(__name__)
HEADER_ROWS = 30  # the header is looked for in this many rows
_TITLE_ROWS = 3  # that may be as wide as the table; further down, a row like a header is data
_SAMPLE = 2**16  # characters that decide the dialect
_DECLARED = re.compile(r'\s*"?sep=(\\t|.)"?[,;\t| ]*\n', re.IGNORECASE)  # Excel's hint


def find_header(rows: Sequence[Sequence[Any]], names: Collection[str]) -> int:
    """Returns the index of the header among a table's first rows. `names` are the user's own, in lower case.

    It is the first row that is not empty, unless that names no known column and a later row is plainly the header.
    """
    filled = [[str(cell).strip().lower() for cell in row if not is_blank(cell)] for row in rows]
    known = [len({cell for cell in row if cell in CONTENT_COLUMNS or cell in names}) for row in filled]
    first = next((index for index, row in enumerate(filled) if row), 0)
    if not any(filled) or known[first]:
        return first
    # For each later row, the most cells that a row above it has. A comment counts as one.
    widths = [1 if row and row[0].startswith("#") else len(row) for row in filled]
    above = {index: max(widths[:index]) for index in range(first + 1, len(rows))}
    for index, widest in above.items():
        stands_out = widest < max(widths[index], 2) or not filled[index - 1]
        if (known[index] > 1 and index <= first + _TITLE_ROWS) or (known[index] and stands_out):
            return index
    for index, widest in above.items():  # columns that only a function of the user's knows, below lone titles
        is_set_off = not filled[index - 1] or " " in filled[first][0]
        is_like_names = all(len(cell) <= 40 and not cell[0].isdigit() for cell in filled[index])
        if widest == 1 < widths[index] and is_set_off and is_like_names:
            return index
    return first


@functools.cache
def note_left_out(where: str, what: str) -> None:
    """Logs once, however often the file is read, that a part of it is not data."""
    log.info("%s: left out %s.", where, what)


def read_header(where: str, cells: Sequence[Any]) -> list[str]:
    """Returns the names of the columns, without the empty cells to which spreadsheets pad a row."""
    header = [str(cell).strip() for cell in cells]
    while header and not header[-1]:
        header.pop()
    check_width(where, len(header))
    return header


def row_values(header: list[str], cells: Sequence[Any]) -> dict[str, Any] | None:
    """Returns a row's cells by their columns' names, or None if it repeats the header, as joined files do."""
    named = list(zip(header, cells, strict=False))
    if all(isinstance(cell, str) and cell.strip().lstrip("\ufeff") == name for name, cell in named):
        return None
    # Numbers in a first column without a name are the index that pandas and R write. All else may be content.
    unnamed = [
        (f"column {index + 1}", cell)
        for index, cell in enumerate(cells)
        if not (index < len(header) and header[index]) and not is_blank(cell) and (index or not str(cell).isdigit())
    ]
    return merge_columns([pair for pair in named if pair[0]] + unnamed)


class _Dialect(NamedTuple):
    """How a table is written. A cursor is a place in the text, and then these."""

    header: list[str]  # empty until it has been read
    delimiter: str
    spaced: bool  # a space follows each delimiter
    quoted: bool = True  # False where quotes are ordinary characters, as in many TSV files


def read_table(text: Text, options: ReadOptions, cursor: Cursor) -> Iterator[Record]:
    """Reads CSV or TSV with a header."""
    dialect = _Dialect(*cursor[1:]) if cursor else _find_dialect(text, options.names)
    for where, cells in _read_cells(text, dialect, options.max_row_bytes):
        header = dialect.header
        if not header:
            dialect = dialect._replace(header=read_header(where, cells))
            continue
        if cells == ["```"] and not text.need(_SAMPLE) and not text.buffer[text.at :].strip():
            return  # the table was copied with its Markdown fence
        while len(cells) > len(header) and is_blank(cells[-1]):
            cells.pop()
        if len(cells) != len(header):
            raise UserError(
                f"{where}: {len(cells)} cells, but the header ({', '.join(header)[:200]}) has {len(header)}. A cell"
                f" with {dialect.delimiter!r} or a line break in it needs double quotes."
            )
        if (values := row_values(header, cells)) is not None:
            yield Record(where, values, [text.place(), *dialect])


def _read_cells(text: Text, dialect: _Dialect, limit: int) -> Iterator[tuple[str, list[str]]]:
    """Yields each row that is not empty, with its file and first line."""
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    taken: list[str] = []  # the lines of the present row
    room = limit  # the characters that it may still have

    def lines() -> Iterator[str]:
        nonlocal room
        while line := text.take_through("\n", room):
            if (room := room - len(line)) < 0:
                raise too_large(where, limit, "Look for a quote that is never closed")
            taken.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, quoting=quoting, strict=True
    )
    empty_rows = 0
    while True:
        where, room = f"{text.name}, line {text.line}", limit
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or not (cells := _literal_cells(taken[0], dialect.delimiter)):
                fix = 'Put a cell with quotes in it in double quotes, and write each inner quote as "".'
                raise UserError(f"{where}: bad quoting ({error}). {fix}") from error
        if "".join(cells).strip():
            empty_rows = 0
            yield where, cells
        elif (empty_rows := empty_rows + 1) > MAX_EMPTY:
            raise too_empty(where)


def _literal_cells(line: str, delimiter: str) -> list[str]:
    """Returns the cells of a line whose quotes are text, as in `"Hi" she said`, or none if they may not be."""
    cells = line.removesuffix("\n").split(delimiter)
    # Text has commas and semicolons of its own, so between those a quote may well have been meant to enclose a cell.
    may_enclose = any(cell.count('"') % 2 or re.fullmatch(r'\s*".*"\s*', cell) for cell in cells)
    return [] if may_enclose and delimiter != "\t" else cells


def _find_dialect(text: Text, names: Collection[str]) -> _Dialect:
    """Passes over all that is above the header. The delimiter is the one that the header's line uses."""
    is_whole = not text.need(_SAMPLE)
    if declared := _DECLARED.match(text.buffer, text.at):
        text.take(declared.end() - text.at)
    likely = "\t,;|" if ".tsv" in text.name.lower() else ",;\t|"
    likely = declared[1].replace("\\t", "\t") if declared else likely
    sample = text.buffer[text.at : text.at + _SAMPLE]
    lines = sample.lstrip(" \n").split("\n")
    text.take(len(sample) - len(sample.lstrip(" \n")))
    delimiters = [max(likely, key=line.count) for line in lines[:HEADER_ROWS]]
    rows = [
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        for line, delimiter in zip(lines, delimiters, strict=False)
    ]
    if len(rows[0]) > 1:  # the lines within a quoted cell are no rows
        rows = rows[: next((at + 1 for at in range(1, len(rows)) if lines[at].count('"') % 2), None)]
    index = find_header(rows, names)
    if any("".join(row).strip() for row in rows[:index]):
        note_left_out(text.name, f"the title above the header in line {text.line + index}")
    text.take(sum(len(line) + 1 for line in lines[:index]))

    header, delimiter = lines[index], delimiters[index]
    # A space at the start of a cell is part of a completion, unless the header has one after each delimiter too.
    spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    unquoted = delimiter == "\t" and _is_unquoted(lines[index:] if is_whole else lines[index:-1], is_whole)
    return _Dialect([], delimiter, spaced, quoted=not unquoted)


def _is_unquoted(lines: list[str], is_whole: bool) -> bool:
    """Returns whether these lines of a TSV file are a row each, and could not have come from a writer that quotes."""
    if len({line.count("\t") for line in lines if line.strip()}) > 1 or any('""' in line for line in lines):
        return False
    try:
        rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        # A quote that is still open may close after the sample, and in a lone column any line looks like a row.
        return "end of data" not in str(error) or (is_whole and "\t" in lines[0])
    return len({len(row) for row in rows if "".join(row).strip()}) > 1  # two stray quotes have joined rows
