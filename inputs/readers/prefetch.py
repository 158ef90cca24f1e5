"""Runs a generator in a background thread, so that its items are ready when they are needed."""

import atexit
import contextlib
import queue
import threading
from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.05


class _PrefetchCancelled(BaseException):
    """Unwinds a prefetch thread whose consumer has gone."""


class _PrefetchThread(threading.Thread):
    def __init__(self, items: Generator[Any, None, None], depth: int):
        super().__init__(name="meshlm-data", daemon=True)
        self.items = items
        self.stopping = False
        self.free_slots = threading.Semaphore(depth)
        self.results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            with contextlib.closing(self.items):
                while self.free_slots.acquire() and not self.stopping:
                    self.results.put((next(self.items), None))
        except BaseException as error:  # StopIteration too
            self.results.put((None, error))

    def stop(self) -> None:
        self.stopping = True
        self.free_slots.release()
        if self is not threading.current_thread():  # the garbage collector may call this from any thread
            self.join(timeout=10)  # the thread may be stuck waiting for a server


def prefetch(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """Yields the generator's items, and raises its error, while a thread makes up to `depth` items in advance.

    Closing the result ends the thread.
    """
    thread = _PrefetchThread(items, depth)
    thread.start()
    try:
        while True:
            check_stop()
            try:
                item, error = thread.results.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            thread.free_slots.release()
            yield item
    finally:
        thread.stop()


def check_stop() -> None:
    """Raises inside a prefetch thread that has been asked to stop. Long work calls this now and then."""
    if getattr(threading.current_thread(), "stopping", False):
        raise _PrefetchCancelled


@atexit.register
def _stop_all() -> None:
    """Ends all prefetch threads. One that is inside the tokenizer or Arrow at exit would abort the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _PrefetchThread):
            thread.stop()
