"""Files on a disk or in a Cloud Storage bucket. `path` gives a `Path` for either; the rest is where the two differ."""

import atexit
import contextlib
import errno
import fcntl
import functools
import glob
import os
import re
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import tensorstore

from .errors import UserError

LOCK_FILE = ".lock"
LEASE_SECONDS = 60.0  # a claim in a bucket that has not been renewed for this long is a dead job's


def is_remote(place: Path | str) -> bool:
    return str(place).startswith("gs://")


def path(text: str, key: str) -> Path:
    """`key` is the config key that gave `text`."""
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


def absolute(place: Path) -> Path:
    """`resolve` would take gs://… for a relative path."""
    return place if is_remote(place) else place.resolve()


def children(folder: Path) -> list[Path]:
    """Empty where there is no such folder, since a bucket has no empty ones."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def find(pattern: Path) -> list[Path]:
    """The files that match a glob, or all that are under a folder, sorted and without hidden ones."""
    text = os.path.join(glob.escape(str(pattern)), "**") if pattern.is_dir() else str(pattern)
    if not is_remote(pattern):
        return [file for file in map(Path, sorted(glob.glob(text, recursive=True))) if file.is_file()]
    fixed = [glob.has_magic(part) for part in [*text.removeprefix("gs://").split("/"), "*"]].index(True)
    found = _buckets().glob(text, detail=True)
    files = (name for name in sorted(found) if found[name]["type"] == "file")
    visible = (name for name in files if not any(part.startswith(".") for part in name.split("/")[fixed:]))
    return [type(pattern)(f"gs://{name}") for name in visible]


def write(file: Path, data: bytes) -> None:
    """Replaces the file in one move, so that a reader never sees half of it."""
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
    """Returns the system's error behind `error` or its causes. TensorStore and Rust's libraries give it as text."""
    while error:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if found := re.search(r"(?:os_error_code='|\(os error )(\w+)", str(error)):
            return int(found[1]) if found[1].isdigit() else getattr(errno, found[1], None)
        error = error.__cause__
    return None


def remove(folder: Path) -> None:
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
    """A new local folder that lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="meshlm-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def local(folder: Path) -> Path:
    """The folder, or a copy of it, for code that reads local files only."""
    if not is_remote(folder):
        return folder
    copy(folder, mirror := scratch())
    return mirror


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A local folder whose files end up in `folder`, for code that writes local files only."""
    mirror = scratch() if is_remote(folder) else folder
    yield mirror
    if mirror is not folder:
        copy(mirror, folder)


def kvstore(folder: Path) -> dict[str, str]:
    """The folder as a TensorStore spec."""
    if not is_remote(folder):
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, inside = f"{folder}/".removeprefix("gs://").partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": inside}


class Taken(Exception):
    """Another process holds the lock."""


class FileLock:
    """Ends with the process, however that ends."""

    def __init__(self, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / LOCK_FILE).open("a")  # NFS shares locks only on files that are open for writing
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise Taken from None

    def held(self) -> bool:
        return not self._file.closed

    def release(self) -> None:
        self._file.close()


class Lease:
    """A lock in a bucket: an object that its holder keeps rewriting, each time on condition that nobody else has.

    A newcomer watches the object and takes it if it stays still, so the machines' clocks need not agree.
    """

    def __init__(self, folder: Path):
        self._store = tensorstore.KvStore.open(kvstore(folder)).result()
        self._guard, self._released, self._lost = threading.Lock(), threading.Event(), False
        seen = first = self._store.read(LOCK_FILE).result()
        deadline = time.monotonic() + LEASE_SECONDS
        while seen.state == "value" and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 60)
            seen = self._store.read(LOCK_FILE).result()
            if seen.state == "value" and seen.stamp.generation != first.stamp.generation:
                raise Taken
        self._generation, self._renewed = seen.stamp.generation, 0.0
        self._name = f"{socket.gethostname()}, process {os.getpid()}, {os.urandom(8).hex()}\n".encode()
        if not self._renew():
            raise Taken
        threading.Thread(target=self._keep, daemon=True).start()

    def held(self) -> bool:
        """Asks the bucket only if the renewals have fallen behind, as when the process was suspended."""
        return not self._lost and (time.monotonic() - self._renewed < LEASE_SECONDS / 2 or self._renew())

    def release(self) -> None:
        with self._guard:
            self._released.set()
            if not self._lost:
                self._store.write(LOCK_FILE, None, if_equal=self._generation).result()
            self._lost = True

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(ValueError):  # the bucket is out of reach; `held` reports it if that lasts
                self._renew()

    def _renew(self) -> bool:
        with self._guard:
            if not self._lost:
                began = time.monotonic()
                generation = self._store.write(LOCK_FILE, self._name, if_equal=self._generation).result().generation
                if not generation:  # a write whose answer was lost is sent again, and then fails on its own result
                    now = self._store.read(LOCK_FILE).result()
                    generation = now.stamp.generation if now.value == self._name else b""
                self._generation, self._renewed, self._lost = generation, began, not generation
            return not self._lost


def lock(folder: Path) -> FileLock | Lease:
    """Raises `Taken` if a living process holds it."""
    if not is_remote(folder):
        return FileLock(folder)
    try:
        return Lease(folder)
    except ValueError as error:  # all that TensorStore raises
        raise OSError(f"{folder} cannot be written: {str(error).partition(' [')[0]}") from error


@functools.cache
def _buckets() -> Any:
    import fsspec

    # These also hold for the client that Orbax makes through etils. Other hosts write too, so no listing may be kept.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    os.environ.setdefault("EPATH_USE_TF", "0")
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    # Without these, the libraries first ask another Google service what kind of bucket it is.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
    return fsspec.filesystem("gcs")
