"""Reads Excel and OpenDocument workbooks with python-calamine.

calamine holds a sheet as a dense grid, and aborts the process when memory runs out. A file of a few kilobytes with one
stray cell far from the table is enough for that. So calamine runs in a child process with a cap on its memory.
"""

import datetime
import io
import itertools
import pickle
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from ...errors import UserError
from .column_names import CONTENT_COLUMNS
from .records import Cursor, ReadOptions, Record, is_blank, written_number
from .splits import splits_named_in
from .tables import HEADER_ROWS, find_header, log_left_out, read_header, row_values

MAX_WORKBOOK_BYTES = 2**30  # unpacked, and in memory
_CHILD_PROGRAM = f"""
import io, pickle, resource, sys
from python_calamine import SheetVisibleEnum, load_workbook
if sys.platform == "linux" and not 0 < resource.getrlimit(resource.RLIMIT_AS)[0] < {MAX_WORKBOOK_BYTES}:
    resource.setrlimit(resource.RLIMIT_AS, ({MAX_WORKBOOK_BYTES}, {MAX_WORKBOOK_BYTES}))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
book = load_workbook(io.BytesIO(sys.stdin.buffer.read()))
pickle.dump([
    (sheet.name, sheet.visible == SheetVisibleEnum.Visible, book.get_sheet_by_name(sheet.name).to_python(False))
    for sheet in book.sheets_metadata
], sys.stdout.buffer)
"""


class _Worksheet(NamedTuple):
    name: str
    is_visible: bool
    header: list[str]
    rows: list[tuple[int, list[Any]]]  # those below the header that are not empty, each with its number


def read_workbook(name: str, stream: BinaryIO, split: str, options: ReadOptions, cursor: Cursor) -> Iterator[Record]:
    """Yields the rows of the sheets that `split` chooses. A cursor is the number of rows read."""
    tables = (
        _find_table(name, title, is_visible, grid, options) for title, is_visible, grid in _load_sheets(name, stream)
    )
    sheets = _choose_sheets(name, [table for table in tables if table], split, options)
    rows = ((sheet, number, cells) for sheet in sheets for number, cells in sheet.rows)
    for count, (sheet, number, cells) in itertools.islice(enumerate(rows, 1), cursor, None):
        if (values := row_values(sheet.header, [_as_shown(cell) for cell in cells])) is not None:
            yield Record(f"{name} (sheet {sheet.name}), row {number}", values, count)


def _load_sheets(name: str, stream: BinaryIO) -> list[tuple[str, bool, list[list[Any]]]]:
    """Returns each sheet's name, whether it is visible, and its cells."""
    too_large = f"{name}: the workbook takes more than {MAX_WORKBOOK_BYTES // 2**30} GB once it is opened."
    too_large += " Delete any stray cells far from the table, or save it as CSV."
    data = stream.read(MAX_WORKBOOK_BYTES)
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    except zipfile.BadZipFile:  # .xls is not an archive
        unpacked = len(data)
    if unpacked >= MAX_WORKBOOK_BYTES:
        raise UserError(too_large)
    # -P keeps modules in the current folder, which may be the data's, from being imported.
    child = subprocess.run([sys.executable, "-P", "-c", _CHILD_PROGRAM], input=data, capture_output=True, check=False)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip()
        if child.returncode < 0 or re.search("MemoryError|PanicException|Cell limit", cause):
            raise UserError(too_large)
        raise UserError(f"{name}: not a valid workbook: {cause.splitlines()[-1]}")
    return pickle.loads(child.stdout)


def _find_table(
    name: str, title: str, is_visible: bool, grid: list[list[Any]], options: ReadOptions
) -> _Worksheet | None:
    """Returns the header and the rows in the cells of the sheet `title`, or None if the sheet is empty."""
    rows = [(number, cells) for number, cells in enumerate(grid, 1) if not all(map(is_blank, cells))]
    if not rows:
        return None
    top = rows[0][0] - 1
    index = top + find_header(grid[top : top + HEADER_ROWS], options.names)
    if index > top:
        log_left_out(name, f"the title above the header in row {index + 1} of the sheet {title}")
    header = read_header(f"{name} (sheet {title}), row {index + 1}", [_as_shown(cell) for cell in grid[index]])
    return _Worksheet(title, is_visible, header, rows=[(number, cells) for number, cells in rows if number > index + 1])


def _choose_sheets(name: str, sheets: list[_Worksheet], split: str, options: ReadOptions) -> list[_Worksheet]:
    """Returns the sheet that is named as the split, or else all that are neither hidden, notes nor another split."""
    splits = {sheet.name: splits_named_in(sheet.name) for sheet in sheets}
    chosen = [sheet for sheet in sheets if sheet.name.lower() == split.lower()]
    if not chosen or split == "train":  # that is the default, and so need not be meant as one sheet's name
        chosen = [sheet for sheet in sheets if sheet.is_visible]
        if len(chosen) > 1 and any(named - {"train"} for named in splits.values()):
            chosen = [sheet for sheet in chosen if split in (splits[sheet.name] or {"train"})]
            if not chosen:
                raise UserError(f"{name} has no sheet for the split {split!r}, only {', '.join(splits)}.")
        chosen = _without_notes(chosen, options)
    chosen_names = {sheet.name for sheet in chosen}
    for sheet in sheets:
        if sheet.name not in chosen_names:
            log_left_out(name, f"the sheet {sheet.name}")
    return chosen


def _without_notes(sheets: list[_Worksheet], options: ReadOptions) -> list[_Worksheet]:
    """Returns the sheets without those that have a single column of an unknown name, unless all are like that."""
    tables = [
        sheet
        for sheet in sheets
        if sum(map(bool, sheet.header)) > 1 or sheet.header[-1].lower() in (*CONTENT_COLUMNS, *options.names)
    ]
    return tables or sheets


def _as_shown(cell: Any) -> Any:
    """Returns a number as Excel's General format shows it, and a date in ISO form.

    calamine does not give a cell's own format.
    """
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e15 else written_number(f"{cell:.15g}")
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return cell.replace("\r\n", "\n") if isinstance(cell, str) else cell
