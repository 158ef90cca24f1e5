"""Orbax, set up so that a failed read or write is one exception, and prints nothing."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Coroutine
from types import ModuleType
from typing import Any

DRAIN_SECONDS = 60  # a transfer that hangs must not hold back the error


@functools.cache
def load() -> ModuleType:
    """`orbax.checkpoint`, which is slow to import."""
    import orbax.checkpoint as ocp
    from orbax.checkpoint._src import asyncio_utils  # saves have no public hook around their event loops

    run_sync = asyncio_utils.run_sync
    asyncio_utils.run_sync = lambda work: run_sync(_drained(work))
    logging.getLogger("absl").addFilter(_not_from_orbax)
    return ocp


async def _drained(work: Coroutine[Any, Any, Any]) -> Any:
    """Raises only when the other transfers have ended.

    Orbax closes its event loop at the first failure. Each transfer that ends after that prints a traceback, and a
    write can put back a folder that was just removed.
    """
    try:
        return await work
    except Exception:
        this = asyncio.current_task()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while others := asyncio.all_tasks() - {this}:
                    await asyncio.gather(*others, return_exceptions=True)
        raise


def _not_from_orbax(record: logging.LogRecord) -> bool:
    """What Orbax logs as an error, with a traceback, it also raises."""
    return "orbax" not in record.pathname
