"""The one thread that calls the back end, and the event loop's way to talk to it."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable

from ..engine.request import Backend, BadRequest, Sampling, Stats, Update

_log = logging.getLogger(__name__)


class HttpError(Exception):
    def __init__(self, status: int, code: str, message: str):
        super().__init__(message)
        self.status, self.code = status, code


@dataclasses.dataclass
class Job:
    """The sequences of one HTTP request. Iterating gives each update with the number of its sequence."""

    sequences: list[tuple[list[int], Sampling]]
    loop: asyncio.AbstractEventLoop
    ids: list[int] = dataclasses.field(default_factory=list)
    _inbox: asyncio.Queue = dataclasses.field(default_factory=asyncio.Queue)

    def post(self, message: tuple[int, Update] | Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self._inbox.put_nowait, message)

    async def receive(self) -> tuple[int, Update]:
        if isinstance(message := await self._inbox.get(), Exception):
            raise message
        return message

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        left = len(self.sequences)
        while left:
            number, update = await self.receive()
            left -= update.finish_reason is not None
            yield number, update


class Worker:
    def __init__(self, backend: Backend, max_queue: int):
        self._backend, self._max_queue = backend, max_queue
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[int, tuple[Job, int]] = {}  # by the back end's id; the worker thread's alone
        self._ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, name="backend", daemon=True)
        self.held = 0  # sequences of the requests that are being answered; the event loop's alone
        self.stats = Stats(0, 0)
        self.failed = False

    def start(self) -> None:
        """Returns when the back end is warm."""
        self._thread.start()
        self._ready.result()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def check_health(self) -> None:
        if self.failed:
            raise _failure(503)

    @contextlib.asynccontextmanager
    async def submit(self, sequences: list[tuple[list[int], Sampling]]) -> AsyncIterator[Job]:
        """Enters once the back end has taken all the sequences. Leaving aborts those that have not finished."""
        self.check_health()
        if self.held + len(sequences) > self._max_queue:
            raise HttpError(429, "queue_full", f"The server holds at most {self._max_queue} sequences. Try again soon.")
        job = Job(sequences, asyncio.get_running_loop())
        self.held += len(sequences)
        self._commands.put(functools.partial(self._add, job))
        try:
            await job.receive()
            yield job
        finally:
            self.held -= len(sequences)
            self._commands.put(functools.partial(self._abort, job))

    def _run(self) -> None:
        try:
            self._backend.warm_up()  # here, because JAX keys its compiled programs on per-thread settings
            self.stats = self._backend.stats()
        except BaseException as error:
            self._ready.set_exception(error)
            return
        self._ready.set_result(None)
        while True:
            try:
                if not self._turn():
                    return
            except Exception:
                _log.exception("The back end failed.")
                self.failed = True  # for good: a step that breaks off may have lost the cache that it was donated
                for job, _ in self._open.values():
                    job.post(_failure(500))
                self._open.clear()

    def _turn(self) -> bool:
        """Runs the commands that wait, then a step. With nothing to do it sleeps. False means stop."""
        for _ in range(self._commands.qsize() or int(self.failed or not self._backend.busy)):
            if (command := self._commands.get()) is None:
                return False
            command()
        if not self.failed:
            updates = self._backend.step() if self._backend.busy else []
            self.stats = self._backend.stats()
            for update in updates:
                job, number = self._open.pop(update.id) if update.finish_reason else self._open[update.id]
                job.post((number, update))
        return True

    def _add(self, job: Job) -> None:
        try:
            self.check_health()
            for number, (prompt, sampling) in enumerate(job.sequences):
                job.ids.append(self._backend.add(prompt, sampling))
                self._open[job.ids[-1]] = job, number
        except Exception as error:  # it concerns this request alone
            if not isinstance(error, BadRequest | HttpError):
                _log.exception("The back end could not take a request.")
                error = HttpError(500, "internal_error", "The back end could not take the request.")
            job.post(error)
            self._abort(job)
        else:
            job.post(None)

    def _abort(self, job: Job) -> None:
        for id in job.ids:
            if self._open.pop(id, None):
                self._backend.abort(id)


def _failure(status: int) -> HttpError:
    return HttpError(status, "backend_failed", "The back end has failed. See the server's log, and restart it.")
