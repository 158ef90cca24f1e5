"""A source as the config describes it: its rows, filtered and mapped, from any place on and in a seeded order."""

import dataclasses
import functools
import hashlib
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..configs.base import DataConfig
from ..errors import UserError, suggest
from .columns import check_columns
from .held_out import content_of, is_held_out
from .readers.code_pages import check_code_page
from .readers.libraries import InMemory
from .readers.prefetch import check_stop
from .readers.records import Cursor, ReadOptions, Record, Shard, check_nesting, size_of, too_large
from .readers.shards import is_empty, open_shards
from .readers.spool import Spool

log = logging.getLogger(__name__)
_MIXED_SHARDS = 8  # their blocks are shuffled together; listing those of all shards would open every file
# The stored bytes of those shards that are copied for shuffling. Training waits for the copy, which happens once if the
# source has no more shards, and else again and again.
_MOST_SPOOLED_ONCE, _MOST_SPOOLED_IN_TURN = 8 * 2**30, 2**30
_MOST_LOADED_ROWS = 1_000_000  # however short they are, unless data.stream_bytes is raised
_MARKED_SHARDS = 16
_MOST_COUNTED_SHARDS = 256  # each must be opened for its metadata
# The fields of an entry of data.mixture: what each must be, and the test for that.
_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "source": ("a path, URL, hub id or tfds:NAME", lambda value: isinstance(value, str | InMemory)),
    "weight": ("a number above 0", lambda value: isinstance(value, int | float) and 0 < value < math.inf),
    "limit": ("a whole number of rows, or 0 for all", lambda value: isinstance(value, int) and value >= 0),
    "split": ("the name of a split", lambda value: isinstance(value, str)),
    "columns": (
        "a dict from the standard column names to the source's",
        lambda value: isinstance(value, Mapping) and all(isinstance(name, str) for name in value.values()),
    ),
    "filter": ("a function from a row to True or False, which only a recipe can give", callable),
    "map": ("a function from a row to a row, which only a recipe can give", callable),
}


@dataclasses.dataclass(frozen=True)
class Shuffle:
    seed: tuple[int, ...]
    block_bytes: int
    spools: bool = True  # shards without small blocks of their own are copied into such blocks


@dataclasses.dataclass(frozen=True)
class DataSource:
    source: str | InMemory
    key: str = "data.train"  # the config key that named it
    split: str = "train"
    weight: float = 1.0
    limit: int = 0  # its first rows that pass the filter
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    filter: Callable[[dict[str, Any]], Any] | None = None
    map: Callable[[dict[str, Any]], Any] | None = None
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    commit: str = ""  # that a hub data set is pinned to
    eval_share: float = 0.0  # of its rows, that are held out
    held_out: bool = False  # it gives those rows, and not the others

    @functools.cached_property
    def shards(self) -> list[Shard]:
        options = dataclasses.replace(self.options, pieces=not (self.filter or self.map), names=self._names)
        return open_shards(self.source, self.split, self.key, options, self.commit)

    def records(self, cursor: Cursor = None, shuffle: Shuffle | None = None) -> Iterator[tuple[Cursor, Record]]:
        """One pass. Each record comes with the cursor from which it is the first."""
        group, index, inside, rows = cursor or (0, 0, None, 0)
        # With a limit, another order of the blocks would give other rows.
        for place, shard, block in self._blocks(group, index, None if self.limit else shuffle):
            for read in shard.read(block, inside):
                check_stop()
                if record := self._process(read):
                    if not self.eval_share or self._is_held_out(record, shard) == self.held_out:
                        yield [*place, inside, rows], record
                    rows += record.piece is None or record.piece.ends
                    if self.limit and rows == self.limit:
                        return
                inside = read.after
            inside = None

    def load(self, most_bytes: float = math.inf) -> list[Record] | None:
        """All records, or None if they are too large. The size of a packed file tells too little, so it is read."""
        stored, size, records = 0, 0, list[Record]()
        for shard in [] if self.limit else self.shards:
            if (stored := stored + shard.size()) > most_bytes:
                return None
        for _, record in self.records():
            size += size_of(record.values)
            if size > most_bytes or len(records) >= max(_MOST_LOADED_ROWS, most_bytes / 32):
                return None
            records.append(record)
        return records

    def stated_rows(self) -> int | None:
        """Returns the number of rows if the source's metadata has it, for a progress bar."""
        if self.eval_share:
            return None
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
                members = self._spooled(members, shuffle.block_bytes) if shuffle.spools else members
                blocks = [(shard, block) for shard in members for block in shard.blocks(shuffle.block_bytes)]
                blocks = permuted(blocks, (*shuffle.seed, group + 1))
            for index in range(skip if group == first else 0, len(blocks)):
                yield [group, index], *blocks[index]

    def _spooled(self, shards: list[Shard], block_bytes: int) -> list[Shard]:
        """Returns the shards, with a copy in place of each whose own blocks are too large to mix well."""
        coarse = {(id(shard), block_bytes): shard for shard in shards if _is_coarse(shard, block_bytes)}
        most = _MOST_SPOOLED_ONCE if len(self.shards) <= _MIXED_SHARDS else _MOST_SPOOLED_IN_TURN
        if sum(shard.size() for shard in coarse.values()) > most:
            _warn_of_coarse_shuffle(self.key)
            return shards
        # The copies serve the next epoch too, if it has the same shards. The others are given up first, for their room.
        spools = {key: spool for key, spool in list(self._spools.items()) if key in coarse}
        self._spools.clear()
        spools |= {key: Spool(shard, block_bytes) for key, shard in coarse.items() if key not in spools}
        self._spools.update(spools)
        return [spools.get((id(shard), block_bytes), shard) for shard in shards]

    @functools.cached_property
    def _spools(self) -> dict[tuple[int, int], Spool]:
        return {}

    @functools.cached_property
    def _names(self) -> tuple[str, ...]:
        """The columns that `columns` names, or whose nested fields it names."""
        names = {name.strip().lower() for name in self.columns.values()}
        return tuple(sorted(names | {name.partition(".")[0] for name in names}))

    def _is_held_out(self, record: Record, shard: Shard) -> bool:
        # A text file is one row, and its pieces depend on the order of reading.
        return is_held_out(shard.mark() if record.piece else content_of(record.values, self._names), self.eval_share)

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
        check_nesting(values := dict(values), record.where)
        return dataclasses.replace(record, values=values)

    def _call(self, name: str, record: Record) -> Any:
        try:
            return getattr(self, name)(record.values)
        except Exception as error:  # the recipe's own code
            raise UserError(f"{record.where}: {self.key}'s {name} raised {type(error).__name__}: {error}") from error


def _is_coarse(shard: Shard, block_bytes: int) -> bool:
    """A shard of unknown size may have no end, and is never copied."""
    blocks = shard.blocks(block_bytes) if shard.size() else []
    return blocks == [None] or 0 < 2 * block_bytes * len(blocks) < shard.size()


@functools.cache
def _warn_of_coarse_shuffle(key: str) -> None:
    log.warning(
        "%s: its files are too large to be copied for shuffling, so each is mixed only within windows. If they are"
        " sorted, save them as plain JSON Lines or as smaller files.",
        key,
    )


def permuted(items: list[Any], seed: tuple[int, ...]) -> list[Any]:
    # NumPy keeps this generator's numbers the same in every version, which a resumed run relies on.
    return [items[index] for index in np.random.RandomState(seed).permutation(len(items))]


def has_eval(data: DataConfig) -> bool:
    """Returns whether there are held-out rows, from `data.eval` or by `data.eval_share`."""
    return bool(data.eval or data.eval_share)


def find_sources(data: DataConfig, part: str = "train") -> list[DataSource]:
    """Returns the sources of `part`: "train" for `data.train` or `data.mixture`, and "eval" for the held-out rows."""
    if not isinstance(data.eval_share, int | float) or not 0 <= data.eval_share < 1:
        raise UserError(f"data.eval_share is {data.eval_share!r}; it must be from 0 to below 1, such as 0.05.")
    if data.eval_share and data.eval:
        raise UserError("data.eval and data.eval_share are both set. Clear one, as with --config.data.eval=''.")
    if data.eval_share and part == "eval":
        return [dataclasses.replace(each, key=f"{each.key} (held out)", held_out=True) for each in find_sources(data)]
    if data.encoding:
        check_code_page(data.encoding)
    separator = data.separator.replace("\\n", "\n").replace("\\t", "\t")  # as a shell passes them
    key = f"data.{part}"
    check_columns(data.columns)
    plain = DataSource(
        source=getattr(data, part),
        key=key,
        split=getattr(data, f"{part}_split"),
        columns=dict(data.columns),
        map=data.format or None,
        options=ReadOptions(data.max_row_bytes, separator, encoding=data.encoding),
        eval_share=data.eval_share,
    )
    if part == "train" and data.mixture:
        if data.train:
            raise UserError("data.train and data.mixture are both set. Clear one, as with --config.data.train=''.")
        return [_member(plain, f"data.mixture[{index}]", entry) for index, entry in enumerate(data.mixture)]
    if not getattr(data, part):
        raise UserError(f"{key} is not set. Give a file, folder, glob or hub data set with --config.{key}=…")
    return [plain]


def _member(defaults: DataSource, key: str, entry: Any) -> DataSource:
    if not isinstance(entry, Mapping) or ("source" in entry) == ("path" in entry):
        raise UserError(f'{key} is {entry!r}; it must be like {{"source": "a.jsonl", "weight": 2}}.')
    fields = {"source" if name == "path" else name: value for name, value in entry.items() if value is not None}
    for name, value in fields.items():
        if name not in _FIELDS:
            hint = suggest(name, _FIELDS) or f" The fields are {', '.join(_FIELDS)}."
            raise UserError(f"{key} has the unknown field {name!r}.{hint}")
        expected, is_valid = _FIELDS[name]
        if not is_valid(value):
            raise UserError(f"{key}: {name} is {value!r}; it must be {expected}.")
    fields["columns"] = dict(fields.get("columns", defaults.columns))
    check_columns(fields["columns"], f"{key}'s columns")
    return dataclasses.replace(defaults, key=key, **fields)
