"""A data file on a disk, in a bucket or on the web: its format, and the blocks that it can be read in."""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from .. import storage
from ..errors import UserError, public_url
from . import binary_formats, text_formats
from .records import Cursor, ReadOptions, Record, too_large
from .text import Text, find_encoding
from .web import WebFile

_JSON, _TABLES, _ARROW = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".arrow", ".feather")
_ARRAY_RECORD = (".array_record", ".arrayrecord")
FORMATS = (*_JSON, *_TABLES, ".txt", ".parquet", *_ARROW, *_ARRAY_RECORD)
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_SCAN = 2**14


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def format_of(name: Path | str) -> str:
    """The extension, without a compression's, a shard's number or a URL's query."""
    name = public_url(str(name)) if is_url(str(name)) else str(name)
    return Path(re.sub(r"(-\d+-of-\d+)?(\.gz|\.zst)?$", "", name.lower())).suffix


class File:
    """A shard. A block of a text format is a range of bytes, and has the rows that begin in it."""

    def __init__(self, place: Path | str, options: ReadOptions):
        self._place, self._options, self._format = str(place), options, format_of(place)
        self._name = public_url(self._place) if is_url(self._place) else self._place
        if self._format not in FORMATS:
            raise UserError(f"{self._name}: unknown format. Save it as one of {', '.join(FORMATS)}, or so with .gz.")

    def size(self) -> int:
        return self._facts[0]

    def stated_rows(self) -> int | None:
        if self._format != ".parquet" or not self._facts[1]:
            return None
        with self._open(unpack=True) as stream:
            return binary_formats.parquet_metadata(self._name, stream).num_rows

    def mark(self) -> bytes:
        size, seeks = self._facts
        digest = hashlib.sha256()
        with self._open() as stream:
            for start in [*range(0, size, max(size // 16, _SCAN)), max(size - _SCAN, 0)] if seeks else [0]:
                stream.seek(start)
                digest.update(stream.read(_SCAN))
        return digest.digest()

    def blocks(self, size: int) -> list[Any]:
        if self._format in _ARRAY_RECORD:
            with binary_formats.open_array_record(self._local) as reader:
                rows = reader.num_records()
            step = max(1, rows * size // self.size())
            return [(start, min(start + step, rows)) for start in range(0, rows, step)]
        if not self._facts[1]:
            return [None]
        if self._format == ".parquet":
            with self._open(unpack=True) as stream:
                return list(range(binary_formats.parquet_metadata(self._name, stream).num_row_groups))
        if self.size() <= size or self._joint is None:
            return [None]
        return [(start, start + size) for start in range(0, self.size(), size)]

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        if self._format in _ARRAY_RECORD:
            yield from binary_formats.read_array_record(self._name, self._local, block, cursor)
            return
        with self._open(unpack=True) as stream:
            if self._format == ".parquet":
                yield from binary_formats.read_parquet(self._name, stream, block, cursor)
            elif self._format in _ARROW:
                yield from binary_formats.read_arrow(self._name, stream, cursor)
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
        text = Text(name, stream, cursor and cursor[0], span)
        if self._format in _JSON:
            yield from text_formats.read_json(text, self._options, cursor, may_wrap=span is None)
        elif self._format in _TABLES:
            yield from text_formats.read_table(text, self._options, cursor)
        elif self._options.separator:
            yield from text_formats.read_documents(text, self._options, cursor)
        else:
            first, last = (span[0] == 0, span[1] == self.size()) if span else (True, True)
            yield from text_formats.read_pieces(text, self._options, cursor, first, last)

    @functools.cached_property
    def _joint(self) -> re.Pattern[bytes] | None:
        """What a block may begin with. A table has none, since a line break may be inside quotes."""
        if self._format not in (*_JSON, ".txt"):
            return None
        with self._open() as stream:
            head = stream.read(2**20)
        if head.startswith((_GZIP, _ZSTD)) or find_encoding(self._name, head[:4])[0] != "utf-8":
            return None
        if self._format in _JSON:
            joint = re.compile(rb"\n\{")
            try:
                json.loads(joint.split(head.lstrip(), 1)[0])  # else that brace is inside an array or a wrapper
            except (ValueError, RecursionError):
                return None
        elif self._options.separator:
            joint = re.compile(rb"\r*\n".join(re.escape(part.encode()) for part in self._options.separator.split("\n")))
        else:
            joint = re.compile(rb"(?<=[a-z]) [a-z]")
        is_row = self._format == ".txt" and not (self._options.separator or self._options.pieces)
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
            if offset - start > self._options.max_row_bytes and (self._format in _JSON or self._options.separator):
                raise too_large(f"{self._name}, at byte {start}", self._options.max_row_bytes)
        return stop

    @functools.cached_property
    def _facts(self) -> tuple[int, bool]:
        """The size, and whether seeking is quick."""
        with self._open() as stream:
            if isinstance(web := getattr(stream, "raw", None), WebFile):
                return web.size, web.has_ranges
            return stream.seek(0, io.SEEK_END), True

    @functools.cached_property
    def _local(self) -> str:
        """For ArrayRecord's library, which takes a path and no stream."""
        if not (is_url(self._place) or storage.is_remote(self._place)):
            return self._place
        copy = storage.scratch() / "shard"
        with self._open() as stream, copy.open("wb") as output:
            output.writelines(iter(lambda: stream.read(2**22), b""))
        return str(copy)

    @contextlib.contextmanager
    def _open(self, unpack: bool = False) -> Iterator[Any]:
        try:
            with _open_stored(self._place) as stream:
                head = stream.read(4) if unpack else b""
                stream.seek(0)
                if head.startswith(_GZIP):
                    yield gzip.GzipFile(fileobj=stream, mode="rb")
                elif head == _ZSTD:
                    yield _unpack_zstandard(stream)
                else:
                    yield stream
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise UserError(f"{self._name}: cannot be read: {error}") from error


def _unpack_zstandard(stream: BinaryIO) -> Any:
    return zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(stream, read_across_frames=True)


def _open_stored(place: str) -> Any:
    if is_url(place):
        return io.BufferedReader(WebFile(place), 2**16)
    if storage.is_remote(place):
        import fsspec

        return fsspec.filesystem("gcs").open(place, "rb", block_size=2**20)  # storage.path has set the client up
    return open(place, "rb")
