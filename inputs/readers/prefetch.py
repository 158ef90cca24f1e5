"""Runs a generator in a thread, ahead of its consumer."""

import atexit
import contextlib
import queue
import threading
from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.05


class _Stopped(BaseException):
    """Unwinds a worker whose consumer has gone."""


class _Worker(threading.Thread):
    def __init__(self, items: Generator[Any, None, None], depth: int):
        super().__init__(name="meshlm-data", daemon=True)
        self.items, self.stopping = items, False
        self.room = threading.Semaphore(depth)
        self.results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            with contextlib.closing(self.items):
                while self.room.acquire() and not self.stopping:
                    self.results.put((next(self.items), None))
        except BaseException as error:  # StopIteration too
            self.results.put((None, error))

    def stop(self) -> None:
        self.stopping = True
        self.room.release()
        if self is not threading.current_thread():  # the garbage collector may run anywhere
            self.join(timeout=10)  # it may be waiting for a server


def prefetch(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """The same items, and the same error, with up to `depth` of them made early. Closing it ends the thread."""
    worker = _Worker(items, depth)
    worker.start()
    try:
        while True:
            check_stop()
            try:
                item, error = worker.results.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            worker.room.release()
            yield item
    finally:
        worker.stop()


def check_stop() -> None:
    """Long work calls this now and then, so that its worker ends soon when asked to."""
    if getattr(threading.current_thread(), "stopping", False):
        raise _Stopped


@atexit.register
def _stop_all() -> None:
    """A thread that is inside the tokenizer or Arrow when the interpreter ends would abort the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _Worker):
            thread.stop()
