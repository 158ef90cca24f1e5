"""Data sets that a library reads: those on the hub, those that `datasets` saved, those of TFDS, and rows in memory."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ... import storage
from ...errors import UserError, suggest
from .binary_formats import plain_values, without_null_fields
from .records import (
    Cursor,
    Record,
    Shard,
    check_nesting,
    check_width,
    make_record,
    merge_columns,
    size_of,
    within_limits,
)
from .revisions import HubName


@dataclasses.dataclass(frozen=True)
class IndexedShard:
    """A `Shard` whose rows are read by index. A block is a range of rows, and a cursor the number of the last read."""

    name: str
    rows: Any  # anything with a length that gives a dict for an index
    from_arrow: bool = False  # whether its structs have gained null fields; see `without_null_fields`
    span: range | None = None  # the indices of the rows, if the shard is a slice

    def size(self) -> int:
        return 0

    def stated_rows(self) -> int:
        return len(self._indices)

    def fingerprint(self) -> bytes:
        texts = [value for row in self._sample() for value in row.values() if isinstance(value, str | list)]
        return repr((len(self._indices), texts)).encode()

    def blocks(self, size: int) -> list[Any]:
        sample, indices = self._sample(), self._indices
        step = max(1, size * len(sample) // max(size_of(sample), 1))
        return [(start, min(start + step, indices.stop)) for start in indices[::step]]

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        first, stop = block or (self._indices.start, self._indices.stop)
        for index in range(cursor or first, stop):
            record = self._record(index)
            yield dataclasses.replace(record, values=without_null_fields(record.values)) if self.from_arrow else record

    @property
    def _indices(self) -> range:
        return self.span or range(len(self.rows))

    def _record(self, index: int) -> Record:
        where, row = f"{self.name}, row {index + 1}", self.rows[index]
        check_nesting(row, where)
        record = make_record(where, plain_values(row), index + 1)
        check_width(where, len(record.values))
        return record

    def _sample(self) -> list[Any]:
        """Returns up to 16 evenly spaced rows."""
        return [self._record(index).values for index in self._indices[:: len(self._indices) // 16 + 1]]


@dataclasses.dataclass(frozen=True)
class IterableShard:
    """One `Shard` of a `datasets.IterableDataset`. It cannot seek, so a cursor is the number of rows to skip."""

    name: str
    dataset: Any
    index: int
    from_hub: bool = False

    def size(self) -> int:
        split = self._split_info
        return (split.num_bytes or 0) // self.dataset.num_shards if split else 0

    def stated_rows(self) -> int | None:
        """Returns an estimate: an equal part of the split's rows, since the hub states only their total."""
        split = self._split_info
        return len(range(self.index, split.num_examples, self.dataset.num_shards)) if split else None

    def fingerprint(self) -> bytes:
        return b""  # a hub data set is known by its size, its number of shards and its first examples

    def blocks(self, size: int) -> list[Any]:
        return [None]

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        return within_limits(self._read(cursor))

    @property
    def _split_info(self) -> Any:
        """What the data set's card says about the split's size, or None."""
        return (self.dataset.info.splits or {}).get(str(self.dataset.split))

    def _read(self, cursor: Cursor) -> Iterator[Record]:
        # An iterable data set that a generator feeds has no features, and its nulls are the user's own.
        clean = without_null_fields if self.from_hub or self.dataset.features else dict
        try:
            rows = self.dataset.shard(self.dataset.num_shards, self.index)
            for number, row in enumerate(rows.skip(cursor) if cursor else rows, (cursor or 0) + 1):
                yield Record(f"{self.name}, row {number}", clean(row), number)
        except Exception as error:  # datasets passes on the errors of the hub client, the network and Arrow
            raise UserError(f"{self.name}: cannot be read: {error}") from error


class InMemory:
    """Rows for `data.train`, `data.eval` or a mixture: dicts or texts, a pandas table or a `datasets` object."""

    def __init__(self, rows: Any):
        self._from_arrow = hasattr(rows, "column_names") or isinstance(rows, Mapping)
        if hasattr(rows, "iloc") and hasattr(rows, "columns"):
            # A pandas DataFrame. Its columns are numbered first, because `to_dict` warns of names that repeat.
            names = list(rows.columns)
            table = rows.set_axis(range(rows.shape[1]), axis=1).to_dict("split")["data"]
            rows = [merge_columns(list(zip(names, cells, strict=True))) for cells in table]
            # pandas gives Arrow's lists, such as those of a Parquet file, as arrays.
            self._from_arrow = any(getattr(cell, "ndim", 0) for cells in table for cell in cells)
        elif hasattr(rows, "iloc"):  # a pandas Series
            rows = rows.tolist()
        if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
            raise UserError(f"Rows in memory must be a list or a data set, not {type(rows).__name__}.")
        if not isinstance(rows, Mapping) and not hasattr(rows, "column_names"):
            rows = list(rows)
            if rows and all(isinstance(row, str | os.PathLike) and os.path.isfile(row) for row in rows):
                raise UserError(
                    f"The rows are names of files, such as {rows[0]}. Give a folder, a glob or data.mixture."
                )
            rows = [{"text": row} if isinstance(row, str) else row for row in rows]
        self._rows = rows

    def __str__(self) -> str:
        return "the data in memory"

    def shards(self, split: str, key: str) -> list[Shard]:
        """Returns the shards of the rows. `split` chooses from a dict of data sets, and `key` is the config key."""
        rows, name = self._rows, f"{key} (in memory)"
        if isinstance(rows, Mapping):
            if not hasattr(rows.get(split), "column_names"):
                found = ", ".join(map(str, rows))
                raise UserError(f"{key} is a dict of {found}, with no data set for the split {split!r}. Give its rows.")
            rows = rows[split]
        if hasattr(rows, "__len__"):
            return [IndexedShard(name, rows, self._from_arrow)]
        return [IterableShard(f"{name}, shard {index + 1}", rows, index) for index in range(rows.num_shards)]


def open_hub(name: HubName, split: str, key: str) -> list[Shard]:
    """Returns the shards of one split of a data set on the Hugging Face hub."""
    import datasets  # slow to import, and local files do not need it

    source = name.repository + (f":{name.config}" if name.config else "")
    revision = {"revision": name.revision} if name.revision else {}
    # Only a downloaded set can be sliced, as in train[:1%], or found in the cache.
    streaming = bool(re.fullmatch(r"[\w.]+", split)) and not datasets.config.HF_HUB_OFFLINE
    try:
        rows = datasets.load_dataset(name.repository, name.config, split=split, streaming=streaming, **revision)
    except Exception as error:
        raise UserError(f"{key}: {source} is no local path, and loading it from the hub failed: {error}") from error
    if not isinstance(rows, datasets.IterableDataset):
        return [IndexedShard(f"{source} ({split})", rows, from_arrow=True)]
    return [
        IterableShard(f"{source} ({split}), shard {index + 1}", rows, index, from_hub=True)
        for index in range(rows.num_shards)
    ]


def open_saved(folder: Path, split: str, key: str) -> list[Shard]:
    """Returns one split of a folder that `save_to_disk` of `datasets` wrote."""
    import datasets

    try:
        rows = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{key}: cannot read the data set saved in {folder}: {error}") from error
    if isinstance(rows, dict):
        if split not in rows:
            raise UserError(f"{key}: {folder} has no split {split!r}, only {', '.join(rows)}.{suggest(split, rows)}")
        rows = rows[split]
    return [IndexedShard(str(folder), rows, from_arrow=True)]


def open_tfds(name: str, split: str, key: str) -> list[Shard]:
    """Returns one split of a prepared TFDS data set.

    It is opened by its folder, because TFDS would look a name up in Google's bucket.
    """
    folder = _find_prepared(name, key)
    import tensorflow_datasets as tfds

    try:
        rows = tfds.builder_from_directory(str(folder)).as_data_source(split)
    except Exception as error:  # TFDS raises all kinds, also for an unknown split or a TFRecord data set
        raise UserError(f"{key}: cannot read the split {split!r} of {folder}: {error}") from error
    return [IndexedShard(f"tfds:{name} ({split})", rows)]


def _find_prepared(name: str, key: str) -> Path:
    """Returns the folder of a TFDS data set. `name` is a folder, or NAME[/CONFIG][:VERSION] under TFDS_DATA_DIR.

    Without a version, the newest is taken.
    """
    if storage.is_remote(name) or name.startswith(("/", ".", "~")):
        folder = storage.path(name, key)
    else:
        root = storage.path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"), "TFDS_DATA_DIR")
        folder = root / name.replace(":", "/")
    children = storage.children(folder)
    versions = [child for child in children if re.fullmatch(r"\d+\.\d+\.\d+", child.name)]
    folder = max(versions, key=lambda child: [*map(int, child.name.split("."))], default=folder)
    if not (folder / "dataset_info.json").exists():
        configs = ", ".join(f"tfds:{name}/{child.name}" for child in children if not child.name.startswith("."))
        build = f"Run `tfds build {name} --file_format=array_record`, or set TFDS_DATA_DIR."
        fix = f"Try {configs}." if configs else build
        raise UserError(f"{key}: no prepared TFDS data set in {folder}. {fix}")
    return folder
