"""A data file on a disk, in a bucket or on the web. It finds the file's format, its blocks, and its reader."""

import dataclasses
import functools
import hashlib
import io
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ... import storage
from ...errors import UserError
from . import binary_formats, text_formats
from .code_pages import find_code_page
from .opening import find_decompressor, is_url, open_bytes, shown_name
from .records import Cursor, ReadOptions, Record, too_large_error, within_limits
from .tables import read_table
from .text import TextReader, find_encoding
from .web import WebFile
from .workbooks import read_workbook

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_ARROW = (".arrow", ".feather")
_ARRAY_RECORD = (".array_record", ".arrayrecord")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
FORMATS = (*_JSON, *_TABLES, ".txt", *WORKBOOKS, ".parquet", *_ARROW, *_ARRAY_RECORD)
_SCAN_BYTES = 2**14  # read at a time for a fingerprint, and in the search for a block's boundary


def format_of(name: Path | str) -> str:
    """Returns the extension, without a compression's, a shard's number or a URL's query."""
    return Path(re.sub(r"(-\d+-of-\d+)?(\.(gz|gzip|zst|zstd|bz2|xz))?$", "", shown_name(str(name)).lower())).suffix


def open_file(location: Path | str, split: str, options: ReadOptions) -> "DataFile":
    """Returns the shard for a file's path or URL, and refuses an extension that is not a known format's."""
    format = format_of(location)
    if format not in FORMATS:
        raise UserError(f"{shown_name(str(location))}: unknown format. Save it as one of {', '.join(FORMATS)}.")
    return DataFile(location=str(location), format=format, options=options, split=split if format in WORKBOOKS else "")


class _FileStat(NamedTuple):
    size: int  # in bytes, as stored
    can_seek: bool  # False for a web server without ranges, where seeking means reading


@dataclasses.dataclass(frozen=True, repr=False)  # a URL may hold secrets
class DataFile:
    """A `Shard` that is one file. In a text format, a block is a range of bytes, and has the rows that begin in it."""

    location: str  # a path or URL
    format: str  # the extension, as `format_of` gives it
    options: ReadOptions
    split: str  # which chooses a workbook's sheets

    @property
    def _name(self) -> str:
        return shown_name(self.location)

    def size(self) -> int:
        return self._stat.size

    def stated_rows(self) -> int | None:
        if self.format != ".parquet" or not self._stat.can_seek:
            return None
        with open_bytes(self.location) as stream:
            return binary_formats.parquet_metadata(self._name, stream).num_rows

    def fingerprint(self) -> bytes:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> bytes:
        """A hash of about 16 stretches from all over the file, or of its start if it cannot seek."""
        size, can_seek = self._stat
        starts = [*range(0, size, max(size // 16, _SCAN_BYTES)), max(size - _SCAN_BYTES, 0)] if can_seek else [0]
        digest = hashlib.sha256()
        with open_bytes(self.location, unpack=False) as stream:
            for start in starts:
                stream.seek(start)
                digest.update(stream.read(_SCAN_BYTES))
        return digest.digest()

    def blocks(self, size: int) -> list[Any]:
        if self.format in _ARRAY_RECORD:
            with binary_formats.open_array_record(self._local_path) as reader:
                rows = reader.num_records()
            step = max(1, rows * size // self.size())
            return [(start, min(start + step, rows)) for start in range(0, rows, step)]
        if not self._stat.can_seek:
            return [None]
        if self.format == ".parquet":
            with open_bytes(self.location) as stream:
                return list(range(binary_formats.parquet_metadata(self._name, stream).num_row_groups))
        if self.size() <= size or self._boundary_pattern is None:
            return [None]
        return [(start, start + size) for start in range(0, self.size(), size)]

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        return within_limits(self._read(block, cursor))

    def _read(self, block: Any, cursor: Cursor) -> Iterator[Record]:
        if self.format in _ARRAY_RECORD:
            yield from binary_formats.read_array_record(self._name, self._local_path, block, cursor)
            return
        with open_bytes(self.location) as stream:
            if self.format == ".parquet":
                yield from binary_formats.read_parquet(self._name, stream, block, cursor)
            elif self.format in _ARROW:
                yield from binary_formats.read_arrow(self._name, stream, cursor)
            elif self.format in WORKBOOKS:
                yield from read_workbook(self._name, stream, self.split, self.options, cursor)
            else:
                yield from self._read_text(stream, block, cursor)

    def _read_text(self, stream: BinaryIO, block: tuple[int, int] | None, cursor: Cursor) -> Iterator[Record]:
        """Yields the rows of JSON, a table or plain text. A block's two ends move on to the next boundary of a row."""
        name, span = self._name, None
        if block:
            start = self._find_boundary(stream, start=block[0], stop=block[1]) if block[0] else 0
            if start >= min(block[1], self.size()):
                return
            span = start, self._find_boundary(stream, start=block[1], stop=self.size())
            if start:  # the lines before the block have not been counted
                name += f" (counting from byte {start})"
            stream.seek(start)
        text = TextReader(name, stream, code_page=lambda: self._code_page, position=cursor and cursor[0], span=span)
        if self.format in _JSON:
            yield from text_formats.read_json(text, self.options, cursor, may_wrap=span is None)
        elif self.format in _TABLES:
            yield from read_table(text, self.options, cursor)
        elif self.options.separator:
            yield from text_formats.read_documents(text, self.options, cursor)
        else:
            has_start = span is None or span[0] == 0
            has_end = span is None or span[1] == self.size()
            yield from text_formats.read_pieces(text, self.options, cursor, has_start=has_start, has_end=has_end)

    @functools.cached_property
    def _code_page(self) -> str:
        with open_bytes(self.location) as stream:
            return find_code_page(stream, self.options.encoding)

    @functools.cached_property
    def _boundary_pattern(self) -> re.Pattern[bytes] | None:
        """The pattern of the bytes that a block may begin with, or None if the file cannot be divided.

        A table has no such pattern, because a line break may be inside quotes.
        """
        if self.format not in (*_JSON, ".txt") or self.options.encoding:  # a match could be inside a character
            return None
        with open_bytes(self.location, unpack=False) as stream:
            head = stream.read(2**20)
        if find_decompressor(head) or find_encoding(self._name, head[:4])[0] != "utf-8":
            return None
        if self.format in _JSON:
            pattern = re.compile(rb"\n\{")
            try:
                json.loads(pattern.split(head.lstrip(), 1)[0])  # else that brace is inside an array or a wrapper
            except (ValueError, RecursionError):
                return None
        elif self.options.separator:
            pattern = re.compile(
                rb"\r*\n".join(re.escape(part.encode()) for part in self.options.separator.split("\n"))
            )
        else:
            pattern = re.compile(rb"(?<=[a-z]) [a-z]")
        is_one_row = self.format == ".txt" and not (self.options.separator or self.options.pieces)
        return pattern if pattern.search(head) and not is_one_row else None

    def _find_boundary(self, stream: BinaryIO, start: int, stop: int) -> int:
        """Returns the offset of the first boundary from `start` on, or `stop` if there is none before that."""
        assert self._boundary_pattern is not None
        stream.seek(start - 1)
        data = stream.read(256)  # chunks overlap, so that a boundary is seen whole, with the byte before it
        for offset in range(start, stop, _SCAN_BYTES):
            data += stream.read(_SCAN_BYTES)
            match = self._boundary_pattern.search(data, 1)
            if match and match.start() <= _SCAN_BYTES:
                return min(offset - 1 + match.start(), stop)
            data = data[_SCAN_BYTES:]
            if offset - start > self.options.max_row_bytes and (self.format in _JSON or self.options.separator):
                raise too_large_error(f"{self._name}, at byte {start}", self.options.max_row_bytes)
        return stop

    @functools.cached_property
    def _stat(self) -> _FileStat:
        with open_bytes(self.location, unpack=False) as stream:
            raw = getattr(stream, "raw", None)
            if isinstance(raw, WebFile):
                return _FileStat(size=raw.size, can_seek=raw.has_ranges)
            return _FileStat(size=stream.seek(0, io.SEEK_END), can_seek=True)

    @functools.cached_property
    def _local_path(self) -> str:
        """The file's path, or that of a local copy, for ArrayRecord's library, which cannot read a stream."""
        if not (is_url(self.location) or storage.is_remote(self.location)):
            return self.location
        copy = storage.scratch() / "shard"
        with open_bytes(self.location, unpack=False) as stream, copy.open("wb") as output:
            shutil.copyfileobj(stream, output, 2**22)
        return str(copy)
