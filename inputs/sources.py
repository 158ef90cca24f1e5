"""A source as the config describes it: its rows, filtered and mapped, from any place on and in a seeded order."""

import dataclasses
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ..errors import UserError, suggest
from .ahead import check_stop
from .columns import check_columns
from .libraries import InMemory
from .records import Cursor, ReadOptions, Record, Shard, size_of, too_large
from .shards import is_empty, open_shards

_MIXED_SHARDS = 8  # their blocks are shuffled together; listing those of all shards would open every file
_MARKED_SHARDS = 16
_MOST_COUNTED_SHARDS = 256  # each must be opened for its metadata
_FIELDS = {
    "source": "a path, URL, hub id or tfds:NAME",
    "weight": "a number above 0",
    "limit": "a whole number of rows, or 0 for all",
    "split": "the name of a split",
    "columns": "a dict from our column names to the source's",
    "filter": "a function from a row to True or False, which only a recipe can give",
    "map": "a function from a row to a row, which only a recipe can give",
}


@dataclasses.dataclass(frozen=True)
class Shuffle:
    seed: tuple[int, ...]
    block_bytes: int


@dataclasses.dataclass(frozen=True)
class Source:
    source: str | InMemory
    key: str = "data.train"  # the config key that named it
    split: str = "train"
    weight: float = 1.0
    limit: int = 0  # its first rows that pass the filter
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    filter: Callable[[dict[str, Any]], Any] | None = None
    map: Callable[[dict[str, Any]], Any] | None = None
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)

    @functools.cached_property
    def shards(self) -> list[Shard]:
        if isinstance(self.source, InMemory):
            return self.source.shards(self.split, self.key)
        options = dataclasses.replace(self.options, pieces=not (self.filter or self.map))
        return open_shards(self.source, self.split, self.key, options)

    def records(self, cursor: Cursor = None, shuffle: Shuffle | None = None) -> Iterator[tuple[Cursor, Record]]:
        """One pass. Each record comes with the cursor from which it is the first."""
        group, index, inside, rows = cursor or (0, 0, None, 0)
        # With a limit, another order of the blocks would give other rows.
        for place, shard, block in self._blocks(group, index, None if self.limit else shuffle):
            for read in shard.read(block, inside):
                check_stop()
                if record := self._process(read):
                    yield [*place, inside, rows], record
                    rows += record.piece is None or record.piece.ends
                    if self.limit and rows == self.limit:
                        return
                inside = read.after
            inside = None

    def load(self, most_bytes: float = math.inf) -> list[Record] | None:
        """All records, or None if they are too large. The size of a packed file tells too little, so it is read."""
        stored, size, records = 0, 0, []
        for shard in [] if self.limit else self.shards:
            if (stored := stored + shard.size()) > most_bytes:
                return None
        for _, record in self.records():
            if (size := size + size_of(record.values)) > most_bytes:
                return None
            records.append(record)
        return records

    def stated_rows(self) -> int | None:
        """Returns the number of rows if the source's metadata has it, for a progress bar."""
        counts = [shard.stated_rows() for shard in self.shards[:_MOST_COUNTED_SHARDS]]
        if None in counts or len(counts) < len(self.shards) or self.filter:
            return self.limit or None
        return min(sum(filter(None, counts)), self.limit or sys.maxsize)

    def mark(self) -> bytes:
        """A hash of every shard's size, and of stretches of some."""
        marked = self.shards[:: math.ceil(len(self.shards) / _MARKED_SHARDS)]
        sizes = repr([self.limit, *(shard.size() for shard in self.shards)]).encode()
        return hashlib.sha256(sizes + b"".join(shard.mark() for shard in marked)).digest()

    def _blocks(self, first: int, skip: int, shuffle: Shuffle | None) -> Iterator[tuple[list[int], Shard, Any]]:
        shards = permuted(self.shards, shuffle.seed) if shuffle else self.shards
        for group in range(first, math.ceil(len(shards) / _MIXED_SHARDS)):
            members = shards[group * _MIXED_SHARDS :][:_MIXED_SHARDS]
            blocks: list[tuple[Shard, Any]] = [(shard, None) for shard in members]
            if shuffle:
                blocks = [(shard, block) for shard in members for block in shard.blocks(shuffle.block_bytes)]
                blocks = permuted(blocks, (*shuffle.seed, group + 1))
            for index in range(skip if group == first else 0, len(blocks)):
                yield [group, index], *blocks[index]

    def _process(self, record: Record) -> Record | None:
        if is_empty(record):
            return None
        if record.piece is None and size_of(record.values) > self.options.max_row_bytes:
            raise too_large(record.where, self.options.max_row_bytes)
        if self.filter and not self._call("filter", record):
            return None
        if not self.map:
            return record
        if not isinstance(values := self._call("map", record), Mapping):
            raise UserError(f"{record.where}: {self.key}'s map or format must return a dict, not {str(values)[:60]}.")
        return dataclasses.replace(record, values=dict(values))

    def _call(self, name: str, record: Record) -> Any:
        try:
            return getattr(self, name)(record.values)
        except Exception as error:  # the recipe's own code
            raise UserError(f"{record.where}: {self.key}'s {name} raised {type(error).__name__}: {error}") from error


def permuted(items: list[Any], seed: tuple[int, ...]) -> list[Any]:
    # NumPy keeps this generator's numbers the same in every version, which a resumed run relies on.
    return [items[index] for index in np.random.RandomState(seed).permutation(len(items))]


def find_sources(data: ConfigDict, part: str = "train") -> list[Source]:
    """The sources of `data.train` or `data.mixture`, or that of `data.eval`."""
    for name in ("max_row_bytes", "shuffle_tokens"):
        if data[name] < 1:
            raise UserError(f"data.{name} is {data[name]}; it must be above 0.")
    separator = data.separator.replace("\\n", "\n").replace("\\t", "\t")  # as a shell passes them
    key, options = f"data.{part}", ReadOptions(data.max_row_bytes, separator)
    check_columns(data.columns)
    plain = Source(
        data[part], key, data[f"{part}_split"], columns=dict(data.columns), map=data.format or None, options=options
    )
    if part == "train" and data.mixture:
        if data.train:
            raise UserError("data.train and data.mixture are both set. Clear one, as with --config.data.train=''.")
        return [_member(plain, f"data.mixture[{index}]", entry) for index, entry in enumerate(data.mixture)]
    if not data[part]:
        raise UserError(f"{key} is not set. Give a file, folder, glob or hub data set with --config.{key}=…")
    return [plain]


def _member(defaults: Source, key: str, entry: Any) -> Source:
    if not isinstance(entry, Mapping | ConfigDict) or ("source" in entry) == ("path" in entry):
        raise UserError(f'{key} is {entry!r}; it must be like {{"source": "a.jsonl", "weight": 2}}.')
    fields = {"source" if name == "path" else name: value for name, value in entry.items() if value is not None}
    for name, value in fields.items():
        if name not in _FIELDS:
            hint = suggest(name, _FIELDS) or f" The fields are {', '.join(_FIELDS)}."
            raise UserError(f"{key} has the unknown field {name!r}.{hint}")
        if not _is_valid(name, value):
            raise UserError(f"{key}: {name} is {value!r}; it must be {_FIELDS[name]}.")
    fields["columns"] = dict(fields.get("columns", defaults.columns))
    check_columns(fields["columns"], f"{key}'s columns")
    return dataclasses.replace(defaults, key=key, **fields)


def _is_valid(name: str, value: Any) -> bool:
    if name == "weight":
        return isinstance(value, int | float) and 0 < value < math.inf
    if name == "limit":
        return isinstance(value, int) and value >= 0
    if name == "columns":
        return isinstance(value, Mapping | ConfigDict) and all(isinstance(each, str) for each in value.values())
    return (
        callable(value) if name in ("filter", "map") else isinstance(value, str | InMemory if name == "source" else str)
    )
