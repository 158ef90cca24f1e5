"""Finds the shards that a source's name stands for: files, a URL, or a library's data set."""

import collections
import difflib
import functools
import glob
import logging
from pathlib import Path

from ... import storage
from ...errors import UserError
from . import libraries
from .files import FORMATS, WORKBOOKS, format_of, open_file
from .opening import is_url
from .records import ReadOptions, Record, Shard, is_blank
from .revisions import HubName, parse_hub_name
from .splits import files_of_split, select_rows

log = logging.getLogger(__name__)
_NOT_DATA = ("readme", "license", "dataset_info", "dataset_infos")  # the names of files, without extension


def open_shards(
    source: str | libraries.InMemory, split: str, key: str, options: ReadOptions, commit: str = ""
) -> list[Shard]:
    """Returns the shards of a split, which may be sliced, as in `train[:90%]`.

    `key` is the config key that named the source. `commit` takes the place of a hub data set's revision.
    """
    if isinstance(source, libraries.InMemory):
        open_split = functools.partial(source.shards, key=key)
    elif source.startswith("tfds:"):  # TFDS and the hub slice their own
        return libraries.open_tfds(source.removeprefix("tfds:"), split, key)
    elif name := hub_name(source):
        return libraries.open_hub(name._replace(revision=commit or name.revision), split, key)
    else:
        open_split = functools.partial(_open_stored, source, key=key, options=options)
    return select_rows(open_split, split, key) if options.splits else open_split(split)


def _open_stored(source: str, split: str, key: str, options: ReadOptions) -> list[Shard]:
    """Returns the shards of a URL, a file, a folder or a glob."""
    if not source:
        raise UserError(f"{key} is empty. Set it to a file, folder, glob or hub data set.")
    if is_url(source):
        return [open_file(source, split, options)]
    path = storage.path(source, key)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return libraries.open_saved(storage.local_copy(path), split, key)
    if path.exists() and not path.is_dir():
        return [open_file(path, split, options)]
    if not (path.exists() or glob.has_magic(source) or storage.is_remote(path)):
        nearest = nearest_path(path)
        raise UserError(f"{key}: no such file: {source}." + (f" Did you mean {nearest}?" if nearest else ""))
    files = _data_files(path, key)
    if not options.splits:  # version 0.1 did not read these formats either
        files = [file for file in files if file.suffix.lower() not in (*WORKBOOKS, ".bz2", ".xz", ".gzip", ".zstd")]
    elif path.is_dir():
        total = len(files)
        files = files_of_split(path, files, split=split, key=key)
        if len(files) < total:
            log.info("%s: the split %s is %d of the %d files in %s.", key, split, len(files), total, path)
    return [open_file(file, split, options) for file in files]


def is_empty_record(record: Record) -> bool:
    """Returns whether all of a row's values are blank. A blank piece of a longer text does not count."""
    is_whole = record.piece is None or (record.piece.ends and not record.piece.before)
    return is_whole and all(map(is_blank, record.values.values()))


def _data_files(path: Path, key: str) -> list[Path]:
    """Returns the data files in a folder or among a glob's matches, sorted by name, and warns of any others."""
    # Excel keeps a file ~$NAME.xlsx beside a workbook that is open.
    found = [
        file for file in storage.find(path) if file.stem.lower() not in _NOT_DATA and not file.name.startswith("~$")
    ]
    files = [file for file in found if format_of(file) in FORMATS]
    if not files:
        raise UserError(f"{key}: no data files ({', '.join(FORMATS)}) at {path}.")
    others = collections.defaultdict(list)
    for file in found:
        if format_of(file) not in FORMATS:
            others[file.suffix.lower()].append(file.name)
    if others:
        kinds = (names[0] + (f" and {len(names) - 1:,} like it" if names[1:] else "") for names in others.values())
        log.warning(
            "%s: these files at %s are in no format of rows, and are not read: %s.", key, path, "; ".join(kinds)
        )
    return files


def hub_name(source: str) -> HubName | None:
    """Returns the parts of a source that names a data set on the hub, or None if it is a path.

    `org/name` could also be a mistyped path, and counts as one if anything on disk resembles it.
    """
    name = parse_hub_name(source)
    if name is None or glob.has_magic(source) or Path(source).exists():
        return None
    path = Path(name.repository)
    is_like_a_path = format_of(path) in FORMATS or path.parent.is_dir() or nearest_path(path)
    return None if is_like_a_path else name


def nearest_path(path: Path) -> Path | None:
    """Returns the existing path that `path` is most likely a misspelling of, or None if there is none."""
    if path.exists():
        return path
    parent = nearest_path(path.parent)
    if parent is None or not parent.is_dir():
        return None
    names = {entry.name.lower(): entry for entry in sorted(parent.glob("*"))}
    nearest = difflib.get_close_matches(path.name.lower(), names, n=1)
    return names[nearest[0]] if nearest else None
