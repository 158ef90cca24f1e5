"""Opens a file on a disk, in a bucket or on the web as a stream of bytes, and decompresses it."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import zstandard

from ... import storage
from ...errors import UserError, public_url
from .records import check_expansion
from .web import WebFile

# A format is told by its first bytes, since a download may have been unpacked, or packed, without a change of its name.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda stream: zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(
        stream, read_across_frames=True
    ),
}


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def shown_name(location: str) -> str:
    """Returns the file's name for messages, which leaves out a URL's query and password."""
    return public_url(location) if is_url(location) else location


def find_decompressor(head: bytes) -> Callable[[BinaryIO], Any] | None:
    """Returns the function that unpacks a file which begins with `head`, or None if it is not compressed."""
    return next((decompress for magic, decompress in _DECOMPRESSORS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def open_bytes(location: str, unpack: bool = True) -> Iterator[Any]:
    """Yields a stream of the file's bytes, decompressed if `unpack` is set.

    A failure to read them, also inside the `with` block, becomes a `UserError`.
    """
    try:
        with _open_stored(location) as stream:
            decompressor = find_decompressor(stream.read(10)) if unpack else None
            stream.seek(0)
            if decompressor:
                yield _DecompressedStream(shown_name(location), stored=stream, unpacked=decompressor(stream))
            else:
                yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise UserError(f"{shown_name(location)}: cannot be read: {error}") from error


def _open_stored(location: str) -> Any:
    if is_url(location):
        return io.BufferedReader(WebFile(location), 2**16)
    if storage.is_remote(location):
        import fsspec

        return fsspec.filesystem("gcs").open(location, "rb", block_size=2**20)  # storage.path has set the client up
    return open(location, "rb")


class _DecompressedStream(io.BufferedIOBase):
    """A decompressor's output, which refuses a compression bomb as soon as it shows."""

    def __init__(self, name: str, stored: BinaryIO, unpacked: BinaryIO):
        self._name = name
        self._stored = stored
        self._unpacked = unpacked

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(2**22), b""))
        data = self._unpacked.read(size)
        check_expansion(self._name, stored=self._stored.tell(), unpacked=self._unpacked.tell())
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._unpacked.seek(offset, whence)
