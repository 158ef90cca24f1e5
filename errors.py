"""The error for a user's mistake, which the scripts print without a traceback."""

import difflib
import re
from collections.abc import Iterable

# A password may hold a slash, so a colon ends the host's name only if a port follows it.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^\s/?#]*|[^\s/?#:@\[]*:(?!\d+[/?#])[^\s@]*)@")
# Only web URLs have a query, since ? is a wildcard in gs:// and in paths. Quotes and punctuation after a URL are kept.
_QUERY = re.compile(r"""(https?://[^\s?#]*)[?#]\S*?(?=['"`)\]},.:;]*(?:\s|$))""", re.IGNORECASE)


class UserError(Exception):
    """An error in the user's input. Its message names the config key or the file and row, the cause, and the fix."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


def without_secrets(text: str) -> str:
    """Returns the text with its URLs cut down to scheme, host and path, so without signatures and passwords."""
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def public_url(url: str) -> str:
    """Returns one URL without its secrets. Unlike in `without_secrets`, a space does not end the URL."""
    return without_secrets(url.replace(" ", "%20"))


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice that is most like `word`, or "" if none is similar."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def check_choice(key: str, value: str, choices: Iterable[str]) -> None:
    """Raises a `UserError` unless `value`, which the config key `key` gave, is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise UserError(f"{key} is {value!r}; it must be one of {', '.join(choices)}.{suggest(value, choices)}")
