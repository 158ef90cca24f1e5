"""Keeps a failed read or write of a checkpoint down to one exception, without tracebacks on the terminal.

Orbax logs the error that it also raises. And it closes its event loop at the first failure, so each transfer that is
still under way then fails where nothing can catch it, and Python prints that.
"""

import asyncio
import functools
import logging
import sys
import traceback
from typing import Any


@functools.cache
def filter_orbax_noise() -> None:
    """Installs the filters, once for the process. Everything that does not come from Orbax passes through them."""
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: "orbax/checkpoint/" not in record.getMessage())
    report = sys.unraisablehook

    def report_unless_abandoned(unraisable: Any) -> None:
        if not _is_abandoned_transfer(unraisable):
            report(unraisable)

    sys.unraisablehook = report_unless_abandoned


def _is_abandoned_transfer(unraisable: Any) -> bool:
    """Returns whether an error is that of a transfer whose event loop Orbax has closed."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(unraisable.exc_traceback)]
    if not frames:
        return False
    # TensorStore hands a finished transfer to the loop from C++, so no Python frame comes before that call.
    if frames[0].co_name.endswith("call_soon_threadsafe"):
        return True
    return asyncio.iscoroutine(unraisable.object) and "orbax" in frames[0].co_filename
