"""Copies a shard that can only be read from its start to a temporary file, so that its blocks can be shuffled."""

import dataclasses
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import zstandard

from ...errors import UserError
from .prefetch import check_stop
from .records import Cursor, Record, Shard, size_of

_ROW_BYTES = 16  # counted for each row besides its values, so that empty rows fill a block too


class Spool:
    """A `Shard` that holds another's parsed records, compressed, in a temporary file without a name.

    A block is an offset and a length in that file, and a cursor the number of rows read of a block.
    """

    def __init__(self, shard: Shard, block_bytes: int):
        self.size = shard.size
        self.stated_rows = shard.stated_rows
        self.fingerprint = shard.fingerprint
        self._blocks: list[tuple[int, int]] = []
        self._file = tempfile.TemporaryFile(prefix="meshlm-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        compressor = zstandard.ZstdCompressor(level=1)
        offset = 0
        for rows in _in_blocks(shard.read(), block_bytes):
            data = memoryview(compressor.compress(pickle.dumps(rows)))
            self._blocks.append((offset, len(data)))
            offset += len(data)
            try:
                while data:  # an unbuffered file may take only a part
                    data = data[self._file.write(data) :]
            except OSError as error:
                raise UserError(
                    f"{rows[0][0]}: shuffling needs a copy of the file in {tempfile.gettempdir()} ({error.strerror})."
                    " Set TMPDIR to a folder with room."
                ) from error

    def blocks(self, size: int) -> list[Any]:
        return list(self._blocks)

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        offset, length = block
        rows = pickle.loads(zstandard.decompress(os.pread(self._file.fileno(), length, offset)))
        for index in range(cursor or 0, len(rows)):
            where, values, plain, piece = rows[index]
            if piece and not index:  # the text before it is in another block
                piece = dataclasses.replace(piece, follows=False)
            yield Record(where, values, after=index + 1, plain=plain, piece=piece)


def _in_blocks(records: Iterator[Record], block_bytes: int) -> Iterator[list[tuple[Any, ...]]]:
    """Yields lists of about `block_bytes` of records. Each is a plain tuple, which is quick to pickle."""
    rows, size = [], 0
    for record in records:
        check_stop()
        rows.append((record.where, record.values, record.plain, record.piece))
        size += size_of(record.values) + _ROW_BYTES
        if size >= block_bytes:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows
