"""Finds the texts inside nested values, such as messages and tool calls, and counts their words."""

import re
from collections.abc import Iterator
from typing import Any

PROSE_WORDS = 3  # a text of this many words counts as prose, and a shorter one as a label or a switch
_SPACELESS = "\u0e00-\u0e7f\u3040-\u9fff"  # Thai, Japanese and Chinese, where three characters count as a word
_WORD = re.compile(rf"[{_SPACELESS}]{{1,3}}|[^\s{_SPACELESS}]+")


def texts_in(value: Any, with_keys: bool = False) -> Iterator[str]:
    """Yields the strings in a value. The keys of objects and the roles of messages come only `with_keys`."""
    if isinstance(value, dict) and with_keys:
        value = [*value, *value.values()]
    elif isinstance(value, dict):
        value = [item for name, item in value.items() if name not in ("role", "from")]
    if isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item, with_keys)
    elif isinstance(value, str):
        yield value


def count_words(text: str, enough: int) -> int:
    """Returns the number of words in the start of a text, which is read far enough to hold `enough` of them."""
    return len(_WORD.findall(text, 0, 100 * enough))


def is_prose(text: str) -> bool:
    return count_words(text, PROSE_WORDS) >= PROSE_WORDS
