"""Reads CSV and TSV as people save them, and finds the header of any table below a title."""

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
    too_empty_error,
    too_large_error,
)
from .text import TextReader

log = logging.getLogger(__name__)
HEADER_ROWS = 30  # the header is looked for in this many rows
_TITLE_ROWS = 3  # so many rows above a header may be as wide as the table; further down, a row like a header is data
_SAMPLE_CHARACTERS = 2**16  # that decide the delimiter and the quoting
_DECLARED_DELIMITER = re.compile(r'\s*"?sep=(\\t|.)"?[,;\t| ]*\n', re.IGNORECASE)  # Excel's sep=; line


def find_header(rows: Sequence[Sequence[Any]], names: Collection[str]) -> int:
    """Returns the index of the header among a table's first rows. `names` are those in `data.columns`, in lower case.

    It is the first row that is not empty, unless that names no known column and a later row is plainly the header.
    """
    filled = [[str(cell).strip().lower() for cell in row if not is_blank(cell)] for row in rows]
    known_counts = [len({cell for cell in row if cell in CONTENT_COLUMNS or cell in names}) for row in filled]
    first = next((index for index, row in enumerate(filled) if row), 0)
    if not any(filled) or known_counts[first]:
        return first
    widths = [1 if row and row[0].startswith("#") else len(row) for row in filled]  # a comment counts as one cell
    widest_above = {index: max(widths[:index]) for index in range(first + 1, len(rows))}

    # A row with known names is the header if it is near the top, wider than all above it, or after an empty row.
    for index, widest in widest_above.items():
        is_near_top = known_counts[index] > 1 and index <= first + _TITLE_ROWS
        stands_out = widest < max(widths[index], 2) or not filled[index - 1]
        if is_near_top or (known_counts[index] and stands_out):
            return index

    # Only a function of the user's may know the columns. Then the header is a row of names below titles of one cell.
    for index, widest in widest_above.items():
        is_set_off = not filled[index - 1] or " " in filled[first][0]
        is_like_names = all(len(cell) <= 40 and not cell[0].isdigit() for cell in filled[index])
        if widest == 1 < widths[index] and is_set_off and is_like_names:
            return index
    return first


@functools.cache
def log_left_out(where: str, what: str) -> None:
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


class _TableFormat(NamedTuple):
    """How a table is written. A cursor is a position in the text, followed by these fields in this order."""

    header: list[str]  # empty until it has been read
    delimiter: str
    spaced: bool  # a space follows each delimiter
    quoted: bool = True  # False where quotes are ordinary characters, as in many TSV files


def read_table(text: TextReader, options: ReadOptions, cursor: Cursor) -> Iterator[Record]:
    """Yields the rows of a CSV or TSV file with a header."""
    table_format = _TableFormat(*cursor[1:]) if cursor else _detect_format(text, options.names)
    for where, cells in _read_cells(text, table_format, options.max_row_bytes):
        header = table_format.header
        if not header:
            table_format = table_format._replace(header=read_header(where, cells))
            continue
        if cells == ["```"] and not text.fill(_SAMPLE_CHARACTERS) and not text.buffer[text.index :].strip():
            return  # the table was copied with its Markdown fence
        while len(cells) > len(header) and is_blank(cells[-1]):
            cells.pop()
        if len(cells) != len(header):
            raise UserError(
                f"{where}: {len(cells)} cells, but the header ({', '.join(header)[:200]}) has {len(header)}. A cell"
                f" with {table_format.delimiter!r} or a line break in it needs double quotes."
            )
        if (values := row_values(header, cells)) is not None:
            yield Record(where, values, [text.position(), *table_format])


def _read_cells(text: TextReader, table_format: _TableFormat, limit: int) -> Iterator[tuple[str, list[str]]]:
    """Yields each row that is not empty, with its file and first line."""
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    row_lines: list[str] = []  # the lines of the present row
    remaining = limit  # the characters that it may still have

    def lines() -> Iterator[str]:
        nonlocal remaining
        while line := text.take_through("\n", remaining):
            remaining -= len(line)
            if remaining < 0:
                raise too_large_error(where, limit, "Look for a quote that is never closed")
            row_lines.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if table_format.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=table_format.delimiter, skipinitialspace=table_format.spaced, quoting=quoting, strict=True
    )
    empty_rows = 0
    while True:
        where = f"{text.name}, line {text.line}"
        remaining = limit
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = _literal_cells(row_lines[0], table_format.delimiter) if len(row_lines) == 1 else []
            if not cells:
                fix = 'Put a cell with quotes in it in double quotes, and write each inner quote as "".'
                raise UserError(f"{where}: bad quoting ({error}). {fix}") from error
        if "".join(cells).strip():
            empty_rows = 0
            yield where, cells
        else:
            empty_rows += 1
            if empty_rows > MAX_EMPTY:
                raise too_empty_error(where)


def _literal_cells(line: str, delimiter: str) -> list[str]:
    """Returns the cells of a line whose quotes are text, as in `"Hi" she said`, or [] if that is in doubt."""
    cells = line.removesuffix("\n").split(delimiter)
    # Text has commas and semicolons of its own, so between those a quote may well have been meant to enclose a cell.
    may_enclose = any(cell.count('"') % 2 or re.fullmatch(r'\s*".*"\s*', cell) for cell in cells)
    return [] if may_enclose and delimiter != "\t" else cells


def _detect_format(text: TextReader, names: Collection[str]) -> _TableFormat:
    """Skips all that is above the header, and returns the table's format. The header's line decides the delimiter."""
    is_whole = not text.fill(_SAMPLE_CHARACTERS)
    candidates = "\t,;|" if ".tsv" in text.name.lower() else ",;\t|"  # in a tie, the first wins
    if declared := _DECLARED_DELIMITER.match(text.buffer, text.index):
        text.take(declared.end() - text.index)
        candidates = declared[1].replace("\\t", "\t")
    sample = text.buffer[text.index : text.index + _SAMPLE_CHARACTERS]
    stripped = sample.lstrip(" \n")
    text.take(len(sample) - len(stripped))

    lines = stripped.split("\n")
    delimiters = [max(candidates, key=line.count) for line in lines[:HEADER_ROWS]]
    rows = [
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        for line, delimiter in zip(lines, delimiters, strict=False)
    ]
    if len(rows[0]) > 1:  # the lines after a quote that stays open are inside a cell, and cannot be the header
        rows = rows[: next((index + 1 for index in range(1, len(rows)) if lines[index].count('"') % 2), None)]
    header_index = find_header(rows, names)
    if any("".join(row).strip() for row in rows[:header_index]):
        log_left_out(text.name, f"the title above the header in line {text.line + header_index}")
    text.take(sum(len(line) + 1 for line in lines[:header_index]))

    header, delimiter = lines[header_index], delimiters[header_index]
    # A space at the start of a cell is part of a completion, unless the header has one after each delimiter too.
    spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    complete_lines = lines[header_index:] if is_whole else lines[header_index:-1]
    unquoted = delimiter == "\t" and _is_unquoted(complete_lines, is_whole)
    return _TableFormat(header=[], delimiter=delimiter, spaced=spaced, quoted=not unquoted)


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
