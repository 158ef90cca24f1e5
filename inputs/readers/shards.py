"""Finds what a source's name stands for: files, a URL, or a library's data set."""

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
from .splits import files_of_split, select

log = logging.getLogger(__name__)
_NOTES = ("readme", "license", "dataset_info", "dataset_infos")


def open_shards(
    source: str | libraries.InMemory, split: str, key: str, options: ReadOptions, commit: str = ""
) -> list[Shard]:
    """`key` is the config key that named the source. `commit` takes the place of a hub data set's revision."""
    if isinstance(source, libraries.InMemory):
        open_split = functools.partial(source.shards, key=key)
    elif source.startswith("tfds:"):  # TFDS and the hub slice their own
        return libraries.open_tfds(source.removeprefix("tfds:"), split, key)
    elif name := hub_name(source):
        return libraries.open_hub(name._replace(revision=commit or name.revision), split, key)
    else:
        open_split = functools.partial(_open_stored, source, key=key, options=options)
    return select(open_split, split, key) if options.splits else open_split(split)


def _open_stored(source: str, split: str, key: str, options: ReadOptions) -> list[Shard]:
    if not source:
        raise UserError(f"{key} is empty. Set it to a file, folder, glob or hub data set.")
    if is_url(source):
        return [open_file(source, split, options)]
    path = storage.path(source, key)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return libraries.open_saved(storage.local(path), split, key)
    if path.exists() and not path.is_dir():
        return [open_file(path, split, options)]
    if not (path.exists() or glob.has_magic(source) or storage.is_remote(path)):
        nearest = nearest_path(path)
        raise UserError(f"{key}: no such file: {source}." + (f" Did you mean {nearest}?" if nearest else ""))
    files = _data_files(path, key)
    if not options.splits:  # such a run did not read these formats either
        files = [each for each in files if each.suffix.lower() not in (*WORKBOOKS, ".bz2", ".xz", ".gzip", ".zstd")]
    elif path.is_dir():
        everything, files = files, files_of_split(path, files, split, key)
        if len(files) < len(everything):
            log.info("%s: the split %s is %d of the %d files in %s.", key, split, len(files), len(everything), path)
    return [open_file(file, split, options) for file in files]


def is_empty(record: Record) -> bool:
    is_whole = record.piece is None or (record.piece.ends and not record.piece.before)
    return is_whole and all(map(is_blank, record.values.values()))


def _data_files(path: Path, key: str) -> list[Path]:
    """Returns the data files in a folder or among a glob's matches, sorted by name, and warns of any others."""
    # Excel keeps a file ~$NAME.xlsx beside a workbook that is open.
    found = [each for each in storage.find(path) if each.stem.lower() not in _NOTES and not each.name.startswith("~$")]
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
    """`org/name` could also be a mistyped path; anything on disk that resembles it decides for the path."""
    if (name := parse_hub_name(source)) is None or glob.has_magic(source) or Path(source).exists():
        return None
    path = Path(name.repository)
    return None if format_of(path) in FORMATS or path.parent.is_dir() or nearest_path(path) else name


def nearest_path(path: Path) -> Path | None:
    if path.exists():
        return path
    parent = nearest_path(path.parent)
    if parent is None or not parent.is_dir():
        return None
    names = {entry.name.lower(): entry for entry in sorted(parent.glob("*"))}
    nearest = difflib.get_close_matches(path.name.lower(), names, n=1)
    return names[nearest[0]] if nearest else None
