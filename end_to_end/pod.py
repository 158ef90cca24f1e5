"""Keeps the smoke tests of a job's hosts in step, through files in a folder that they all see.

The tests cannot use JAX's coordinator for this: it belongs to each stage, and one stage is killed.
"""

import contextlib
import time
from pathlib import Path

from meshlm import storage

SHARING_SECONDS = 90  # NFS may remember for a minute that a file was not there


class Pod:
    """One host's view of the others. A host that works alone is a pod of one, and never waits."""

    def __init__(self, folder: Path, index: int, count: int, timeout: float):
        self.folder = folder
        self.index = index  # of this host
        self.count = count
        self.timeout = timeout
        self._notes = folder / "notes"

    @property
    def leads(self) -> bool:
        """Whether this host runs the stages that need only one, and judges the results."""
        return self.index == 0

    def check_sharing(self) -> None:
        """Ends the test unless all hosts see the same folder."""
        self.arrive("start")
        if not self._all_arrive("start", min(SHARING_SECONDS, self.timeout)):
            raise SystemExit(f"FAILED: the hosts do not share {self.folder}. Give --scratch=gs://BUCKET/PATH.")

    def arrive(self, point: str) -> None:
        """Tells the others that this host has come to `point`."""
        if self.count > 1:
            storage.write(self._notes / f"{point}-{self.index}", b"")

    def meet(self, point: str) -> None:
        """Waits until every host has come to `point`."""
        self.arrive(point)
        if not self._all_arrive(point, self.timeout):
            raise SystemExit(f"FAILED: the time ran out before all hosts had come to the stage {point}.")

    def fail(self) -> None:
        """Tells the other hosts that this one has failed, so that they stop waiting."""
        with contextlib.suppress(OSError):  # the folder may be what failed
            self.arrive("failed")

    def _all_arrive(self, point: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.count > 1:
            notes = [note.name.rpartition("-") for note in storage.children(self._notes)]
            if failed := [index for name, _, index in notes if name == "failed"]:
                raise SystemExit(f"FAILED: host {failed[0]} failed, and its output says why.")
            if sum(name == point for name, _, _ in notes) == self.count:
                break
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True
