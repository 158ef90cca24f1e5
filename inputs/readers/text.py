"""A file's text, decoded as it is needed, with places to come back to."""

import codecs
import json
import re
from collections.abc import Callable
from typing import BinaryIO

from ...errors import UserError
from .code_pages import explain
from .records import MAX_EMPTY, Cursor, too_empty

_CHUNK = 2**16
_VISIBLE = re.compile(r"[^\s\ufeff]")  # joined files have a BOM at each joint


class Text:
    """`buffer[at:]` is what has been read and not yet used, with Unix line ends.

    `io.TextIOWrapper` cannot stand in: its places are opaque, and differ from those that checkpoints hold.
    """

    def __init__(
        self,
        name: str,
        stream: BinaryIO,
        code_page: Callable[[], str],
        place: Cursor = None,
        span: tuple[int, int] | None = None,
        errors: str = "strict",
    ):
        """Begins at a `place()`, or else at the start of `span`, a range of bytes of a file that is not UTF-16 or 32.

        `code_page` is asked for the encoding once a file without a BOM turns out not to be ASCII.
        """
        self.name, self.buffer, self.at, self._stream = name, "", 0, stream
        head = b"" if span and span[0] else stream.read(4)
        self._encoding, bom = find_encoding(name, head)
        self._code_page = code_page if self._encoding == "utf-8" and not bom else None
        self._errors, self._blank = errors, 0  # the latter counts the white space that was read last
        self._stop: int | None = span[1] if span else None
        offset, skip, line = place or (max(span[0] if span else 0, bom), 0, 1)
        self._offset: int = offset
        self.line: int = line
        self._undecoded = head[self._offset :]
        if self._offset > len(head):
            stream.seek(self._offset)
        self._chunks: list[tuple[int, int]] = []  # of the buffer: where each begins in the file, and its characters
        self._ended = False
        self.need(skip)
        self.at = skip

    @property
    def left(self) -> int:
        return len(self.buffer) - self.at

    def place(self) -> Cursor:
        skip = self.at
        for offset, length in self._chunks:
            if skip < length:
                return [offset, skip, self.line]
            skip -= length
        return [self._offset, 0, self.line]

    def need(self, count: int) -> bool:
        """Reads until `count` characters are left; False if the text ends first."""
        while self.left < count and not self._ended:
            self._read(max(_CHUNK, count - self.left))
        return self.left >= count

    def take(self, count: int) -> str:
        taken = self.buffer[self.at : self.at + count]
        self.at, self.line = self.at + len(taken), self.line + taken.count("\n")
        return taken

    def peek_through(self, end: str, most: int) -> str:
        """Returns the text up to and including `end`, or all that is left. It gives up after `most` characters."""
        while (found := self.buffer.find(end, self.at)) < 0 and self.left <= most and not self._ended:
            self.need(min(2 * self.left, most) + 1)
        return self.buffer[self.at : None if found < 0 else found + len(end)]

    def take_through(self, end: str, most: int) -> str:
        return self.take(len(self.peek_through(end, most)))

    def next_visible(self) -> str:
        """Passes over white space, and returns the next character without taking it; empty at the end."""
        while not (found := _VISIBLE.search(self.buffer, self.at)):
            self.take(self.left)
            if not self.need(1):
                return ""
        self.take(found.start() - self.at)
        return found[0]

    def _read(self, count: int) -> None:
        used = 0
        while self._chunks and used + self._chunks[0][1] <= self.at:
            used += self._chunks.pop(0)[1]
        if self._stop is not None:
            count = max(0, min(count, self._stop - self._offset - len(self._undecoded)))
        new = self._stream.read(count)
        data, self._ended = self._undecoded + new, not new
        if self._code_page and not data.isascii():
            self._encoding, self._code_page = self._code_page(), None
        decoder = codecs.getincrementaldecoder(self._encoding)(self._errors)
        try:
            decoded = decoder.decode(data, self._ended)
        except UnicodeDecodeError as error:
            good = _unix_line_ends(data[: error.start].decode(self._encoding, "replace"))
            line = self.line + self.buffer.count("\n", self.at) + good.count("\n")
            raise UserError(f"{self.name}, line {line}: {explain(error, self._encoding)}") from error
        text = decoded if self._ended else decoded.rstrip("\r")  # the rest of a line end may be in the next chunk
        held = decoded[len(text) :]
        size = len(data) - len(decoder.getstate()[0]) - len(held.encode(self._encoding))
        text = _unix_line_ends(text)
        self._blank = 0 if _VISIBLE.search(text) else self._blank + len(text)
        if self._blank + len(held) > MAX_EMPTY:
            raise too_empty(f"{self.name}, line {self.line}")
        self._chunks.append((self._offset, len(text)))
        self._offset, self._undecoded = self._offset + size, data[size:]
        self.buffer, self.at = self.buffer[used:] + text, self.at - used


def _unix_line_ends(text: str) -> str:
    if "\r\r\n" in text:  # Python's csv writes this on Windows, unless told not to
        text = re.sub(r"(?<!\r)\r++\n", "\n", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_encoding(name: str, head: bytes) -> tuple[str, int]:
    """Returns the kind of Unicode that a file's first four bytes point to, and the length of its BOM."""
    if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"):
        raise UserError(f"{name}: this is an archive, a workbook or Parquet. Unpack it, or give it its own extension.")
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"):
        if head.startswith(bom := "\ufeff".encode(encoding)):
            return encoding, len(bom)
    return json.detect_encoding(head), 0  # finds UTF-16 without a BOM by its zero bytes
