"""Parquet, Arrow and ArrayRecord, a few rows at a time."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from ...errors import UserError
from .records import (
    MAX_NESTING,
    Cursor,
    Record,
    check_expansion,
    check_width,
    make_record,
    merge_columns,
    too_deep,
    written_number,
)

_ROWS = 64  # turned into Python values at a time


@contextlib.contextmanager
def _arrow_errors(name: str, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except MemoryError as error:
        raise UserError(f"{name}: a batch of its rows does not fit in memory. Remove the largest.") from error
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name}: not a valid {kind} file: {error}") from error


def parquet_metadata(name: str, stream: BinaryIO) -> Any:
    import pyarrow.parquet

    with _arrow_errors(name, "Parquet"):
        return pyarrow.parquet.ParquetFile(stream).metadata


def read_parquet(name: str, stream: BinaryIO, block: int | None, cursor: Cursor) -> Iterator[Record]:
    """A block is a row group, and a cursor the number of the last row read."""
    import pyarrow.parquet

    with _arrow_errors(name, "Parquet"):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)  # else a group is read whole
        check_width(name, len(file.schema_arrow))
        done, end = cursor or 0, 0
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            if block not in (None, group) or end <= done:
                continue
            for column in map(file.metadata.row_group(group).column, range(file.metadata.num_columns)):
                check_expansion(name, stored=column.total_compressed_size, unpacked=column.total_uncompressed_size)
            for batch in file.iter_batches(_ROWS, [group], use_threads=False):
                skip = min(max(done - start, 0), len(batch))
                for number, row in enumerate(_rows(batch.slice(skip)), start + skip + 1):
                    yield Record(f"{name}, row {number}", row, number)
                start += len(batch)


def read_arrow(name: str, stream: BinaryIO, cursor: Cursor) -> Iterator[Record]:
    """A cursor holds where a batch is, the rows before that batch, and the rows read of it."""
    with _arrow_errors(name, "Arrow"):
        first, before, skip = cursor or (0, 0, 0)
        for place, batch in _arrow_batches(stream, first):
            check_width(name, batch.num_columns)
            for start in range(skip, len(batch), _ROWS):
                for number, row in enumerate(_rows(batch.slice(start, _ROWS)), start + 1):
                    yield Record(f"{name}, row {before + number}", row, [place, before, number])
            before, skip = before + len(batch), 0


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    names, columns = batch.schema.names, [each.to_pylist(maps_as_pydicts="lossy") for each in batch.columns]
    for cells in zip(*columns, strict=True):
        yield without_padding(merge_columns(list(zip(names, cells, strict=True))))


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row from Arrow without the null fields of its structs.

    All structs of a column have the same fields, so each tool call gains the other calls' arguments, as null.
    """
    return {name: _without_nulls(value, MAX_NESTING) for name, value in row.items()}


def _without_nulls(value: Any, levels: int) -> Any:
    """Goes no deeper than `levels`, since a row with more is refused anyway."""
    if levels and isinstance(value, dict):
        return {name: _without_nulls(each, levels - 1) for name, each in value.items() if each is not None}
    if levels and isinstance(value, list) and value and not isinstance(value[0], int | float | str):
        return [_without_nulls(each, levels - 1) for each in value]
    return value


def _arrow_batches(stream: BinaryIO, first: int) -> Iterator[tuple[int, Any]]:
    """The file format numbers its batches. In the stream format, which `datasets` writes, their offsets serve."""
    import pyarrow.ipc

    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file:
        file = pyarrow.ipc.open_file(stream)
        yield from ((number, file.get_batch(number)) for number in range(first, file.num_record_batches))
        return
    batches = iter(pyarrow.ipc.open_stream(stream))
    if first > stream.tell():
        next(batches)  # dictionaries come with the first batch
        stream.seek(first)
    place = stream.tell()
    for batch in batches:
        yield place, batch
        place = stream.tell()


@contextlib.contextmanager
def open_array_record(name: str) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        with contextlib.closing(ArrayRecordReader(name, "readahead_buffer_size:0")) as reader:
            if not reader.ok():
                reader.close()  # which raises with the cause
            yield reader
    except RuntimeError as error:
        raise UserError(f"{name}: not a valid ArrayRecord file: {error}") from error


def read_array_record(name: str, local: str, block: tuple[int, int] | None, cursor: Cursor) -> Iterator[Record]:
    """A block is a range of rows, and a cursor the number of the last row read."""
    with open_array_record(local) as reader:
        first, stop = block or (0, reader.num_records())
        for start in range(cursor or first, stop, _ROWS):
            for number, data in enumerate(reader.read(list(range(start, min(start + _ROWS, stop)))), start + 1):
                where = f"{name}, row {number}"
                yield make_record(where, _parse_record(where, data), number)


def _parse_record(where: str, data: bytes) -> Any:
    try:
        return json.loads(data, parse_float=written_number)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError:
        pass  # then it may be a tf.Example
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        features = tf_example_pb2.Example.FromString(data).features.feature
    except DecodeError:
        features = {}
    if data and not features:
        raise UserError(f"{where}: the record is neither JSON nor a tf.Example: {data[:40]!r}.")
    row = {}
    for column in sorted(features):
        kind = features[column].WhichOneof("kind")
        values = plain_values(list(getattr(features[column], kind).value)) if kind else None
        row[column] = values[0] if values and len(values) == 1 else values  # the format has only lists
    return row


def plain_values(value: Any) -> Any:
    """TensorFlow's formats give text as bytes, and numbers as arrays."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # an image, say, in a column that is never used
            return value.decode()
    if isinstance(value, dict):
        return {name: plain_values(each) for name, each in value.items()}
    if isinstance(value, list):
        return [plain_values(each) for each in value] if value and not isinstance(value[0], int) else value
    return plain_values(value.tolist()) if hasattr(value, "tolist") else value
