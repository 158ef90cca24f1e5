"""Checks that all hosts see the same run folder, and can write in it."""

import contextlib
import secrets
import time
from pathlib import Path

from ... import hosts, storage
from ...errors import UserError

PROBE_PREFIX = ".probe-"
WAIT_SECONDS = 5.0  # this can be short: a probe's name is new, so NFS has not cached that it is missing


def check_shared(folder: Path) -> None:
    """Refuses a folder that some host cannot write, or has its own copy of. All hosts call it, and it leaves no files.

    Every host writes a fresh token, and reads back the first host's. Files from an earlier job would prove nothing.
    """
    token = hosts.gather(secrets.token_hex(8))[0]
    first_probe = folder / f"{PROBE_PREFIX}{token}-0"
    local_probe = folder / f"{PROBE_PREFIX}{token}-{hosts.index()}"
    new_folders = [] if storage.is_remote(folder) else [path for path in (folder, *folder.parents) if not _exists(path)]
    try:
        for index, failure in enumerate(hosts.gather(_try_writing(local_probe, token))):
            if failure:
                raise UserError(
                    f"run_dir: process {index} cannot write in {folder} ({failure}). Every host writes its own shards"
                    " of a checkpoint: give them all write access, or choose another run_dir."
                )
        sees_probe = hosts.gather(_appears(first_probe, token))
        if not all(sees_probe):
            processes = ", ".join(str(index) for index, sees in enumerate(sees_probe) if not sees)
            raise UserError(
                f"run_dir: the hosts do not share {folder}: process {processes} cannot see a file that process 0"
                " wrote there. Set run_dir to gs://BUCKET/PATH, or to a folder on a file system that all hosts mount."
            )
    finally:
        with contextlib.suppress(OSError):
            local_probe.unlink()
        for path in new_folders:
            with contextlib.suppress(OSError):  # another host's file is still there, and that host removes the folder
                path.rmdir()


def _exists(folder: Path) -> bool:
    try:
        return folder.exists()
    except PermissionError:  # the write is about to report it
        return True


def _try_writing(file: Path, token: str) -> str:
    """Writes the token to the file. Returns the cause of a failure, or "" if there is none."""
    try:
        storage.write(file, token.encode())
    except Exception as error:  # gcsfs passes on the errors of the network and of Google's libraries
        return str(getattr(error, "strerror", None) or error) or type(error).__name__
    return ""


def _appears(file: Path, token: str) -> bool:
    """Returns whether the file holds the token within `WAIT_SECONDS`."""
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        with contextlib.suppress(OSError):
            if file.read_text() == token:
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(WAIT_SECONDS / 20)
