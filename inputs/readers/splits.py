"""Finds splits and slices of files and folders, such as `test` and `train[:90%]`, as `datasets` understands them."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError, suggest
from .libraries import IndexedShard, IterableShard
from .prefetch import check_stop
from .records import Cursor, Record, Shard

# These are the rules of `datasets.data_files`. That module is not used, since it takes seconds to import and would let
# a file that is not data, such as test.py, make a split.
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")


def splits_named_in(name: str) -> set[str]:
    """Returns the splits that have a keyword in the name of a file, folder or sheet."""
    words = re.split(r"[-._ 0-9/]", name.lower())
    return {split for split, keywords in _KEYWORDS.items() if any(word in words for word in keywords.split("|"))}


def files_of_split(folder: Path, files: list[Path], split: str, key: str) -> list[Path]:
    """Returns those of a folder's data files that belong to the split. A folder that is not divided gives them all."""
    names = [str(file).removeprefix(str(folder).rstrip("/") + "/") for file in files]
    # Three rules give each file a set of splits. The first rule that finds any split holds for all files.
    by_shard = [{match[1]} if match else set() for match in map(_SHARDED.fullmatch, names)]
    by_folder = [splits_named_in(name.rpartition("/")[0]) for name in names]
    by_file = [splits_named_in(name.rpartition("/")[2]) for name in names]
    file_splits = next((rule for rule in (by_shard, by_folder) if any(rule)), by_file)
    available = sorted(set().union(*file_splits))

    if not available:
        return files
    if available == ["train"]:
        # Another name than validation or test may be left over from a recipe, which meant it for its own data set.
        if split not in ("validation", "test") or not all(file_splits):
            return files
    elif unclear := [name for name, splits in zip(names, file_splits, strict=True) if len(splits) != 1]:
        raise UserError(
            f"{key}: the names in {folder} divide it into splits ({', '.join(available)}), but do not tell which"
            f" one {unclear[0]} is in. Rename or move that file, or choose the files with a glob, such as {folder}/**."
        )
    elif len(available) == 1:
        return files
    if split not in available:
        raise UserError(
            f"{key}: {folder} has no split {split!r}, only {', '.join(available)}.{suggest(split, available)}"
            " Choose one with data.train_split, data.eval_split or a mixture's split."
        )
    return [file for file, splits in zip(files, file_splits, strict=True) if split in splits]


def select_rows(open_split: Callable[[str], list[Shard]], spec: str, key: str) -> list[Shard]:
    """Returns the shards of a split, of a slice such as `train[:90%]`, or of several that are joined by `+`.

    `open_split` returns the shards of a whole split, given its name.
    """
    if not re.search(r"[\[\]+]", spec):
        return open_split(spec)
    from datasets import ReadInstruction  # slow to import

    names = dict.fromkeys(re.split(r"[\[(]", part)[0].strip() for part in spec.split("+"))
    try:
        instruction = ReadInstruction.from_spec(spec)
        splits = {name: open_split(name) for name in names}
        if any(one == other for one, other in itertools.combinations(splits.values(), 2)):
            raise UserError(f"{key}: the split {spec!r} would read the same rows twice, as the source has no splits.")
        counts = {name: [_count_rows(shard) for shard in shards] for name, shards in splits.items()}
        parts = instruction.to_absolute({name: sum(shard_counts) for name, shard_counts in counts.items()})
    except (ValueError, AssertionError) as error:
        raise UserError(f"{key}: the split {spec!r} is not like train[:90%] or train[100:200]: {error}") from error

    chosen = []
    for part in parts:
        rows_before = 0
        for shard, count in zip(splits[part.splitname], counts[part.splitname], strict=True):
            rows = range(max(part.from_ - rows_before, 0), min(part.to - rows_before, count))
            if rows:
                chosen.append(shard if len(rows) == count else _sliced(shard, rows))
            rows_before += count
    if not chosen:
        raise UserError(f"{key}: the split {spec!r} has no rows, of {sum(map(sum, counts.values())):,} in all.")
    return chosen


def _sliced(shard: Shard, rows: range) -> Shard:
    return dataclasses.replace(shard, span=rows) if isinstance(shard, IndexedShard) else _SlicedShard(shard, rows)


def _count_rows(shard: Shard) -> int:
    """Returns the exact number of a shard's rows, and reads them all if its metadata does not give that."""
    stated = None if isinstance(shard, IterableShard) else shard.stated_rows()  # the former only estimates
    if stated is not None:
        return stated
    count = 0
    for record in shard.read():
        check_stop()
        if record.is_partial:
            raise UserError(f"{record.where} is one long text, and a slice takes rows. Set data.separator.")
        count += 1
    return count


@dataclasses.dataclass(frozen=True)
class _SlicedShard:
    """Some rows of a shard that must be read from its start. A cursor is [the rows passed, the shard's cursor]."""

    shard: Shard
    rows: range

    def size(self) -> int:
        return self.shard.size()

    def stated_rows(self) -> int:
        return len(self.rows)

    def fingerprint(self) -> bytes:
        return self.shard.fingerprint() + repr(self.rows).encode()

    def blocks(self, size: int) -> list[Any]:
        return [None]

    def read(self, block: Any = None, cursor: Cursor = None) -> Iterator[Record]:
        passed, shard_cursor = cursor or (0, None)
        for index, record in zip(range(passed, self.rows.stop), self.shard.read(None, shard_cursor), strict=False):
            check_stop()
            if index >= self.rows.start:
                yield dataclasses.replace(record, after=[index + 1, record.after])
