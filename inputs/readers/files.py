"""A data file on a disk, in a bucket or on the web: its format, and the blocks that it can be read in."""

import dataclasses
import functools
import hashlib
import io
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ... import storage
from ...errors import UserError
from . import binary_formats, text_formats
from .code_pages import find_code_page
from .opening import find_decompressor, is_url, open_bytes, shown_name
from .records import Cursor, ReadOptions, Record, too_large, within_limits
from .tables import read_table
from .text import Text, find_encoding
from .web import WebFile
from .workbooks import read_workbook

_JSON, _TABLES, _ARROW = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".arrow", ".feather")
_ARRAY_RECORD = (".array_record", ".arrayrecord")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
FORMATS = (*_JSON, *_TABLES, ".txt", *WORKBOOKS, ".parquet", *_ARROW, *_ARRAY_RECORD)
_SCAN = 2**14


def format_of(name: Path | str) -> str:
    """Returns the extension, without a compression's, a shard's number or a URL's query."""
    return Path(re.sub(r"(-\d+-of-\d+)?(\.(gz|gzip|zst|zstd|bz2|xz))?$", "", shown_name(str(name)).lower())).suffix


def open_file(place: Path | str, split: str, options: ReadOptions) -> "File":
    if (format := format_of(place)) not in FORMATS:
        raise UserError(f"{shown_name(str(place))}: unknown format. Save it as one of {', '.join(FORMATS)}.")
    return File(str(place), format, options, split if format in WORKBOOKS else "")


@dataclasses.dataclass(frozen=True, repr=False)  # a URL may hold secrets
class File:
    """A shard. A block of a text format is a range of bytes, and has the rows that begin in it."""

    place: str
    format: str
    options: ReadOptions
    split: str  # which chooses a workbook's sheets

    @property
    def _name(self) -> str:
        return shown_name(self.place)

    def size(self) -> int:
        return self._facts[0]

    def stated_rows(self) -> int | None:
        if self.format != ".parquet" or not self._facts[1]:
            return None
        with open_bytes(self.place) as stream:
            return binary_formats.parquet_metadata(self._name, stream).num_rows

    def mark(self) -> bytes:
        return self._mark

    @functools.cached_property
    def _mark(self) -> bytes:
        size, seeks = self._facts
        digest = hashlib.sha256()
        with open_bytes(self.place, unpack=False) as stream:
            for start in [*range(0, size, max(size // 16, _SCAN)), max(size - _SCAN, 0)] if seeks else [0]:
                stream.seek(start)
                digest.update(stream.read(_SCAN))
        return digest.digest()

    def blocks(self, size: int) -> list[Any]:
        if self.format in _ARRAY_RECORD:
            with binary_formats.open_array_record(self._local) as reader:
                rows = reader.num_records()
            step = max(1, rows * size // self.size())
            return [(start, min(start + step, rows)) for start in range(0, rows, step)]
        if not self._facts[1]:
            return [None]
        if self.format == ".parquet":
            with open_bytes(self.place) as stream:
                return list(range(binary_formats.parquet_metadata(self._name, stream).num_row_groups))
        if self.size() <= size or self._joint is None:
            return [None]
        return [(start, start + size) for start in range(0, self.size(), size)]

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        return within_limits(self._read(block, cursor))

    def _read(self, block: Any, cursor: Cursor) -> Iterator[Record]:
        if self.format in _ARRAY_RECORD:
            yield from binary_formats.read_array_record(self._name, self._local, block, cursor)
            return
        with open_bytes(self.place) as stream:
            if self.format == ".parquet":
                yield from binary_formats.read_parquet(self._name, stream, block, cursor)
            elif self.format in _ARROW:
                yield from binary_formats.read_arrow(self._name, stream, cursor)
            elif self.format in WORKBOOKS:
                yield from read_workbook(self._name, stream, self.split, self.options, cursor)
            else:
                yield from self._read_text(stream, block, cursor)

    def _read_text(self, stream: BinaryIO, block: tuple[int, int] | None, cursor: Cursor) -> Iterator[Record]:
        name, span = self._name, None
        if block:
            start = self._find_joint(stream, block[0], block[1]) if block[0] else 0
            if start >= min(block[1], self.size()):
                return
            span = start, self._find_joint(stream, block[1], self.size())
            name += f" (counting from byte {start})" if start else ""  # the lines before it have not been read
            stream.seek(start)
        text = Text(name, stream, code_page=lambda: self._code_page, place=cursor and cursor[0], span=span)
        if self.format in _JSON:
            yield from text_formats.read_json(text, self.options, cursor, may_wrap=span is None)
        elif self.format in _TABLES:
            yield from read_table(text, self.options, cursor)
        elif self.options.separator:
            yield from text_formats.read_documents(text, self.options, cursor)
        else:
            first, last = (span[0] == 0, span[1] == self.size()) if span else (True, True)
            yield from text_formats.read_pieces(text, self.options, cursor, first, last)

    @functools.cached_property
    def _code_page(self) -> str:
        with open_bytes(self.place) as stream:
            return find_code_page(stream, self.options.encoding)

    @functools.cached_property
    def _joint(self) -> re.Pattern[bytes] | None:
        """What a block may begin with. A table has none, since a line break may be inside quotes."""
        if self.format not in (*_JSON, ".txt") or self.options.encoding:  # a joint could be inside a character
            return None
        with open_bytes(self.place, unpack=False) as stream:
            head = stream.read(2**20)
        if find_decompressor(head) or find_encoding(self._name, head[:4])[0] != "utf-8":
            return None
        if self.format in _JSON:
            joint = re.compile(rb"\n\{")
            try:
                json.loads(joint.split(head.lstrip(), 1)[0])  # else that brace is inside an array or a wrapper
            except (ValueError, RecursionError):
                return None
        elif self.options.separator:
            joint = re.compile(rb"\r*\n".join(re.escape(part.encode()) for part in self.options.separator.split("\n")))
        else:
            joint = re.compile(rb"(?<=[a-z]) [a-z]")
        is_row = self.format == ".txt" and not (self.options.separator or self.options.pieces)
        return joint if joint.search(head) and not is_row else None

    def _find_joint(self, stream: BinaryIO, start: int, stop: int) -> int:
        """The first from `start` on, or `stop` if there is none before it."""
        assert self._joint is not None
        stream.seek(start - 1)
        data = stream.read(256)  # chunks overlap, so that a joint is seen whole, with the byte before it
        for offset in range(start, stop, _SCAN):
            data += stream.read(_SCAN)
            if (found := self._joint.search(data, 1)) and found.start() <= _SCAN:
                return min(offset - 1 + found.start(), stop)
            data = data[_SCAN:]
            if offset - start > self.options.max_row_bytes and (self.format in _JSON or self.options.separator):
                raise too_large(f"{self._name}, at byte {start}", self.options.max_row_bytes)
        return stop

    @functools.cached_property
    def _facts(self) -> tuple[int, bool]:
        """The size, and whether seeking is quick."""
        with open_bytes(self.place, unpack=False) as stream:
            if isinstance(web := getattr(stream, "raw", None), WebFile):
                return web.size, web.has_ranges
            return stream.seek(0, io.SEEK_END), True

    @functools.cached_property
    def _local(self) -> str:
        """For ArrayRecord's library, which takes a path and no stream."""
        if not (is_url(self.place) or storage.is_remote(self.place)):
            return self.place
        copy = storage.scratch() / "shard"
        with open_bytes(self.place, unpack=False) as stream, copy.open("wb") as output:
            shutil.copyfileobj(stream, output, 2**22)
        return str(copy)
