"""The error for a user's mistake, which the scripts print without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the key, or the file and row, then the cause and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the choice nearest to `word`; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def check_choice(key: str, value: str, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise UserError(f"{key} is {value!r}; it must be one of {', '.join(choices)}.{suggest(value, choices)}")
