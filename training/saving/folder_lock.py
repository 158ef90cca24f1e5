"""The lock that keeps two jobs out of one run folder, on a disk or in a Cloud Storage bucket."""

import contextlib
import fcntl
import os
import socket
import threading
import time
from pathlib import Path

import tensorstore

from ... import storage

LOCK_FILE = ".lock"
LEASE_SECONDS = 60.0  # a lease that has not been renewed for this long belongs to a dead job


class LockTaken(Exception):
    """Another process holds the lock."""


class FileLock:
    """A lock on a disk. The system releases it when the process ends, however that happens."""

    def __init__(self, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / LOCK_FILE).open("a")  # NFS shares locks only on files that are open for writing
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise LockTaken from None

    def is_held(self) -> bool:
        return not self._file.closed

    def release(self) -> None:
        self._file.close()


class Lease:
    """A lock in a bucket: an object that its holder keeps rewriting, each time on condition that nobody else has.

    A newcomer watches the object and takes it if it does not change, so the machines' clocks need not agree.
    """

    def __init__(self, folder: Path):
        self._store = tensorstore.KvStore.open(storage.kvstore(folder)).result()
        self._mutex = threading.Lock()
        self._released = threading.Event()
        self._lost = False
        self._generation = self._wait_until_free()  # the bucket's version of the object, as it was last seen
        self._renewed_at = 0.0
        self._holder = f"{socket.gethostname()}, process {os.getpid()}, {os.urandom(8).hex()}\n".encode()
        if not self._renew():
            raise LockTaken
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def is_held(self) -> bool:
        """Returns whether this process still has the lease.

        It asks the bucket only if the renewals have fallen behind, as they do when the process is suspended.
        """
        return not self._lost and (time.monotonic() - self._renewed_at < LEASE_SECONDS / 2 or self._renew())

    def release(self) -> None:
        with self._mutex:
            self._released.set()
            if not self._lost:
                self._store.write(LOCK_FILE, None, if_equal=self._generation).result()
            self._lost = True

    def _wait_until_free(self) -> bytes:
        """Returns the object's generation once it is missing or has expired. Raises `LockTaken` if it is renewed."""
        latest = first = self._store.read(LOCK_FILE).result()
        deadline = time.monotonic() + LEASE_SECONDS
        while latest.state == "value" and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 60)
            latest = self._store.read(LOCK_FILE).result()
            if latest.state == "value" and latest.stamp.generation != first.stamp.generation:
                raise LockTaken
        return latest.stamp.generation

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(ValueError):  # the bucket is out of reach; `is_held` reports it if that lasts
                self._renew()

    def _renew(self) -> bool:
        """Rewrites the object unless another process has, and returns whether the lease is still this one's."""
        with self._mutex:
            if self._lost:
                return False
            started_at = time.monotonic()
            generation = self._store.write(LOCK_FILE, self._holder, if_equal=self._generation).result().generation
            if not generation:  # a write whose answer was lost is sent again, and then fails on its own result
                current = self._store.read(LOCK_FILE).result()
                generation = current.stamp.generation if current.value == self._holder else b""
            self._generation = generation
            self._renewed_at = started_at
            self._lost = not generation
            return not self._lost


def lock(folder: Path) -> FileLock | Lease:
    """Locks a folder for this process. Raises `LockTaken` if a living process holds the lock."""
    if not storage.is_remote(folder):
        return FileLock(folder)
    try:
        return Lease(folder)
    except ValueError as error:  # TensorStore raises nothing else
        raise OSError(f"{folder} cannot be written: {str(error).partition(' [')[0]}") from error
