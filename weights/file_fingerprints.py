"""Fingerprints a model's files, so that a later change to them is noticed.

A fingerprint has each file's size and the CRC32C of all its bytes. A bucket already knows that sum, so nothing is
downloaded. A file on a disk is read once. The fingerprint also has the file's version (its inode and times), and the
file is read again only if that differs, as it does in a copy.
"""

import base64
import fnmatch
import hashlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from .. import hosts, storage
from .checkpoints import read_record, recorded_sums

TOKENIZER_FILES = ("token*.json", "*.jinja", "*.model")
MODEL_FILES = ("*.safetensors", "*.bin", *TOKENIZER_FILES)
SETTLED_SECONDS = 2  # the coarsest file times; a file that is newer could change again and keep its version
FILES_AT_ONCE = 8

Files = Mapping[str, Path]  # by their names within the source
Fingerprint = dict[str, dict[str, Any]]  # each file's size, crc32c and version, by the same names

log = logging.getLogger(__name__)
_known: dict[tuple[str, str], str] = {}  # CRC32C by path and version


class _FileStatus(NamedTuple):
    size: int
    version: str  # empty if the file is so new that an equal version would not prove equal content
    crc32c: str | None  # None until the file is read


def matching_files(path: Path, patterns: Sequence[str] = MODEL_FILES) -> Files:
    """Returns the file at `path`, or those in the folder that match."""
    if path.is_file():
        return {"": path}
    named = (file for file in storage.children(path) if any(fnmatch.fnmatch(file.name, glob) for glob in patterns))
    return {file.name: file for file in named if file.is_file()}


def checkpoint_files(folder: Path, step: int) -> Files:
    """Returns the files that identify a step.

    That is its record, whose sums every reader verifies. A folder that version 0.1 converted has no sums, and is
    identified by its weights.
    """
    path = folder / "checkpoints" / str(step)
    record = read_record(folder, step)
    has_sums = recorded_sums(record, "params") or record.get("checksums")
    files = [path / "record" / "metadata"] if has_sums else storage.find(path / "params")
    return {str(file).removeprefix(f"{path}/"): file for file in files}


def fingerprint(files: Files, earlier: Fingerprint | None = None) -> Fingerprint:
    """Returns the files' fingerprint. Files that have the same version as in `earlier` are not read."""
    statuses = {name: _status(file) for name, file in files.items()}
    for name, status in statuses.items():
        if earlier and status.version and earlier.get(name, {}).get("version") == status.version:
            _known[str(files[name]), status.version] = earlier[name]["crc32c"]
    sums = _checksums({files[name]: status for name, status in statuses.items()})
    return {
        name: {"size": status.size, "crc32c": sums[files[name]], "version": status.version}
        for name, status in statuses.items()
    }


def is_unchanged(files: Files, earlier: Fingerprint) -> bool:
    """Returns whether the files hold what they did when `earlier` was made, wherever they are now."""
    sizes = {name: _status(file).size for name, file in files.items()}
    if sizes != {name: entry["size"] for name, entry in earlier.items()}:
        return False
    return all(entry["crc32c"] == earlier[name]["crc32c"] for name, entry in fingerprint(files, earlier).items())


def read_together(files: Iterable[Path]) -> None:
    """Divides among the hosts the reading that `fingerprint` would do. All hosts must call it."""
    statuses = {file: _status(file) for file in sorted(set(files), key=str)[hosts.index() :: hosts.count()]}
    statuses = {file: status for file, status in statuses.items() if status.version}
    found = [(str(file), statuses[file].version, crc32c) for file, crc32c in _checksums(statuses).items()]
    _known.update({(path, version): crc32c for share in hosts.gather(found) for path, version, crc32c in share})


def sampled_fingerprint(path: Path) -> str:
    """Returns the fingerprint that run folders of version 0.1 have: a hash of some stretches of each local file."""
    patterns = (*MODEL_FILES, "checkpoints/*/_CHECKPOINT_METADATA")
    files = [path] if path.is_file() else sorted(file for pattern in patterns for file in path.glob(pattern))
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(size // 16, 2**16)):
                stream.seek(start)
                digest.update(stream.read(2**16))
    return digest.hexdigest()[:16]


def _status(file: Path) -> _FileStatus:
    if storage.is_remote(file):
        return _FileStatus(*storage.version(file))
    stat = file.stat()
    # A program can set a file's time of modification back, but not its time of change.
    settled = abs(time.time() - stat.st_ctime) >= SETTLED_SECONDS
    version = f"{stat.st_ino} {stat.st_mtime_ns} {stat.st_ctime_ns}" if settled else ""
    return _FileStatus(size=stat.st_size, version=version, crc32c=None)


def _checksums(statuses: Mapping[Path, _FileStatus]) -> dict[Path, str]:
    """Returns each file's CRC32C, and reads only the files for which that is not known."""
    found = {file: status.crc32c or _known.get((str(file), status.version)) for file, status in statuses.items()}
    unread = [file for file, crc32c in found.items() if crc32c is None]
    size = sum(statuses[file].size for file in unread)
    if size > 1e9:
        log.info("Reading %.0f GB in %s for their checksums.", size / 1e9, unread[0].parent)
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        read = dict(zip(unread, pool.map(_crc32c, unread), strict=True))
    _known.update({(str(file), statuses[file].version): read[file] for file in unread if statuses[file].version})
    return {file: crc32c or read[file] for file, crc32c in found.items()}


def _crc32c(file: Path) -> str:
    """Returns the file's CRC32C, written as Cloud Storage writes it."""
    checksum = google_crc32c.Checksum()
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()
