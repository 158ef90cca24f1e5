"""Runs checks one after another, and then shows their results together on one screen."""

import logging
import shutil
import textwrap
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ..errors import UserError

log = logging.getLogger(__name__)
_INDENT = 21  # of the details, which follow the columns of the verdict and the name


class CheckResult(NamedTuple):
    verdict: Literal["pass", "FAIL", "not run"]
    detail: str


class Checklist:
    def __init__(self) -> None:
        self.results: dict[str, CheckResult] = {}

    @property
    def failed(self) -> list[str]:
        """The names of the checks that have failed."""
        return [name for name, result in self.results.items() if result.verdict == "FAIL"]

    def run(self, name: str, check: Callable[[], str], needs: Sequence[str] = ()) -> None:
        """Runs `check` if those that it `needs` have passed. A check returns its finding, or raises `UserError`."""
        if not_passed := [other for other in needs if self.results[other].verdict != "pass"]:
            self.results[name] = CheckResult("not run", f"It needs {not_passed[0]} to pass.")
            return
        log.info("== %s", name)
        try:
            self.results[name] = CheckResult("pass", check())
        except (UserError, OSError) as error:
            self.results[name] = CheckResult("FAIL", str(error))
            log.info("%s", error)

    def __str__(self) -> str:
        rows = (f"  {verdict:<8}{name:<11}{_wrap(detail)}" for name, (verdict, detail) in self.results.items())
        return "\n".join(rows)


def _wrap(text: str) -> str:
    """Wraps the text to the terminal, and indents all lines but the first to the column of the details."""
    width = max(shutil.get_terminal_size((120, 0)).columns - _INDENT, 40)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * _INDENT).join(line for paragraph in text.splitlines() for line in wrapper.wrap(paragraph))
