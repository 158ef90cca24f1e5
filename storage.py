"""Files on a disk or in a Cloud Storage bucket.

`path` returns a `Path` for either. The other functions are the operations in which the two differ.
"""

import atexit
import contextlib
import errno
import functools
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from .errors import UserError


def is_remote(location: Path | str) -> bool:
    """Returns whether a path is in a bucket."""
    return str(location).startswith("gs://")


def path(text: str, key: str) -> Path:
    """Returns the path for a local name or a gs:// URL, whose bucket must open. Errors name the config key `key`."""
    if not is_remote(text):
        if "://" in text:
            raise UserError(f"{key} is {text!r}; of URLs, only gs://BUCKET/PATH is supported.")
        return Path(text).expanduser()
    from etils import epath

    bucket = text.removeprefix("gs://").partition("/")[0]
    if not bucket:
        raise UserError(f"{key} is {text!r}, which names no bucket.")
    try:
        _buckets().info(bucket)
    except Exception as error:  # gcsfs passes on the errors of the network and of Google's libraries
        raise UserError(
            f"{key}: gs://{bucket} cannot be opened ({type(error).__name__}: {error}). Check the name, and log in with"
            " `gcloud auth application-default login`."
        ) from error
    return cast(Path, epath.Path(text))


def absolute(location: Path) -> Path:
    """Returns the absolute path. `Path.resolve` alone would take gs://… for a relative one."""
    return location if is_remote(location) else location.resolve()


def children(folder: Path) -> list[Path]:
    """Returns a folder's entries, sorted. A missing folder counts as empty, since a bucket has no empty folders."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def find(pattern: Path) -> list[Path]:
    """Returns the files that match a glob, or all that are under a folder, sorted and without hidden ones."""
    text = os.path.join(glob.escape(str(pattern)), "**") if pattern.is_dir() else str(pattern)
    if not is_remote(pattern):
        return [file for file in map(Path, sorted(glob.glob(text, recursive=True))) if file.is_file()]
    parts = text.removeprefix("gs://").split("/")
    first_wildcard = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    files = []
    for name, info in sorted(_buckets().glob(text, detail=True).items()):
        is_hidden = any(part.startswith(".") for part in name.split("/")[first_wildcard:])
        if info["type"] == "file" and not is_hidden:
            files.append(type(pattern)(f"gs://{name}"))
    return files


def write(file: Path, data: bytes) -> None:
    """Writes or replaces a file atomically, so that a reader never sees half of it."""
    if is_remote(file):
        _buckets().pipe_file(str(file), data)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


def modified(file: Path) -> float:
    """Returns when a file on a disk or in a bucket was last written, in seconds since 1970."""
    return _buckets().modified(str(file)).timestamp() if is_remote(file) else file.stat().st_mtime


def version(file: Path) -> tuple[int, str, str | None]:
    """Returns an object's size and generation in its bucket, and the CRC32C that the bucket has for it, in base64."""
    info = _buckets().info(str(file))
    return int(info["size"]), str(info["generation"]), info.get("crc32c")


def error_number(error: BaseException | None) -> int | None:
    """Returns the errno of `error` or of one of its causes. TensorStore and Rust's libraries give it as text."""
    while error:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if found := re.search(r"(?:os_error_code='|\(os error )(\w+)", str(error)):
            return int(found[1]) if found[1].isdigit() else getattr(errno, found[1], None)
        error = error.__cause__
    return None


def remove(folder: Path) -> None:
    """Deletes a folder with all that is in it, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(folder):
            _buckets().rm(str(folder), recursive=True)
        else:
            shutil.rmtree(folder)


def copy(folder: Path, to: Path) -> None:
    """Copies a folder's files between disks and buckets."""
    for file in find(folder):
        copy_file(file, to / str(file).removeprefix(f"{folder}/"))


def copy_file(file: Path, to: Path) -> None:
    """Copies one file between disks and buckets. `to` is the copy's path."""
    if not is_remote(to):
        to.parent.mkdir(parents=True, exist_ok=True)
        if is_remote(file):
            _buckets().get_file(str(file), str(to))
        else:
            shutil.copyfile(file, to)
    elif is_remote(file):
        _buckets().cp_file(str(file), str(to))
    else:
        write(to, file.read_bytes())


def cache_folder() -> Path:
    """Returns the folder for what can be computed again, such as compiled programs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshlm"


def scratch() -> Path:
    """Returns a new local folder, which is deleted when the process ends."""
    folder = tempfile.mkdtemp(prefix="meshlm-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def local_copy(folder: Path) -> Path:
    """Returns a local folder as it is, and downloads one from a bucket, for code that reads only local files."""
    if not is_remote(folder):
        return folder
    download = scratch()
    copy(folder, to=download)
    return download


@contextlib.contextmanager
def local_staging(folder: Path) -> Iterator[Path]:
    """Yields a local folder whose files end up in `folder`, for code that writes only local files."""
    if not is_remote(folder):
        yield folder
        return
    staging = scratch()
    yield staging
    copy(staging, to=folder)


def kvstore(folder: Path) -> dict[str, str]:
    """Returns the spec of a TensorStore key-value store in the folder."""
    if not is_remote(folder):
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, inside = f"{folder}/".removeprefix("gs://").partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": inside}


@functools.cache
def _buckets() -> Any:
    """Returns the gcsfs file system."""
    import fsspec

    # This also applies to the client that Orbax makes through etils. Other hosts write too, so no listing may be kept.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    os.environ.setdefault("EPATH_USE_TF", "0")
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    # Without these, the libraries first ask another Google service what kind of bucket it is.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
    return fsspec.filesystem("gcs")
