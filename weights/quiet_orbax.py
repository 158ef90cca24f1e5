"""Orbax, set up so that a failed read or write is one exception, and prints nothing."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Coroutine
from types import ModuleType
from typing import Any

DRAIN_SECONDS = 60  # a slow transfer holds back the error for no longer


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
    """Raises only when the other transfers on its event loop have ended.

    Orbax closes the loop at the first failure, and each transfer that ends after that prints a traceback.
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
