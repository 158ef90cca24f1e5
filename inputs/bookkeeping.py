"""Judges a column that a row's form does not use: whether it is bookkeeping, a copy, or content that would be lost."""

import re
from typing import Any, NamedTuple

from .conversations.texts import PROSE_WORDS, count_words, texts_in
from .readers.column_names import with_aliases

_PROMPT_COLUMNS = with_aliases("text", "prompt", "instruction", "input", "system", "history", "tools", "messages")

# These patterns are for a column's name in lower case, or for its last word. Such content may be a single word.
_PROMPT_NAMES = re.compile(
    rf"(.*[\W_])?({'|'.join(_PROMPT_COLUMNS)}|choices|options|passages?|documents?|query|schema|numbers|nums)"
    r"|[a-h]|(option|choice)[\W_]?\w"
)
_ANSWER_NAMES = re.compile(
    rf"(.*[\W_])?({'|'.join(with_aliases('completion'))}|answers|reply|replies|children|solution|summary|target"
    r"|explanation|hint|rationale|reasoning|thinking)|chosen|rejected"
)
_MEDIA_NAMES = re.compile(r"(image|img|audio|video)s?(_(url|path|file|bytes)s?)?|pixel_values")
_METADATA_NAMES = re.compile(r"(.*[\W_])?meta(data)?|(extra_)?info")
_TITLE_NAMES = re.compile(r"(.*[\W_])?(title|topic|subject|(sub)?categor(y|ies)|tags?|licen[cs]es?|langs?|languages?)")
_LABEL_NAMES = re.compile(
    r"(.*[\W_])?(id|name|path|file|filename|url|source|origin|dataset|subset|split|domain|type|labels?|model|version"
    r"|author|annotator|reviewer|by|country|state|date|time|timestamp|at|score|rating|level|difficulty|status)"
)
# A column that is named like a title or a label holds content once it has this many words.
_TITLE_WORDS = 40
_LABEL_WORDS = 8
_TIDIED_SHARE = 0.8  # of a prompt's words. UltraChat's `prompt` is its first message, before that was tidied


class Used(NamedTuple):
    """What reaches the model of a row. Each is a text, or lists and objects that hold texts."""

    context: Any
    answers: Any
    is_conversation: bool = False  # the row had its own messages


def is_media(column: str) -> bool:
    return _MEDIA_NAMES.fullmatch(column) is not None


def belongs_in_prompt(column: str) -> bool:
    return _PROMPT_NAMES.fullmatch(column) is not None


def carries_content(column: str, value: Any) -> bool:
    """Returns whether a value that is not empty may be meant for the model, going by its name and its words."""
    if _METADATA_NAMES.fullmatch(column):
        return False
    texts = list(texts_in(value))
    if belongs_in_prompt(column) or _ANSWER_NAMES.fullmatch(column):
        return column.isalpha() or any(map(str.strip, texts))  # num_answers=3 is a count
    is_label = _LABEL_NAMES.fullmatch(column)
    least = _TITLE_WORDS if _TITLE_NAMES.fullmatch(column) else _LABEL_WORDS if is_label else PROSE_WORDS
    for text in texts:
        words = count_words(text, least)
        if words >= least or (column == "source" and words >= PROSE_WORDS and text.rstrip()[-1] in ".?!。"):
            return True
    return False


def is_copy(column: str, value: Any, used: Used) -> bool:
    """Returns whether a column only repeats what reaches the model in the place where its name says that it belongs."""
    own = [words for text in texts_in(value) if (words := _words(text)).strip()] or [_words(str(value))]
    context, answers = ([_words(text) for text in texts_in(side)] for side in (used.context, used.answers))
    if column == "text" and all(text in own[0] for text in context + answers):  # as Alpaca's, a rendering of the row
        return True
    if column == "prompt" and used.is_conversation:
        known, asked = set(" ".join(context).split()), " ".join(own).split()
        return sum(word in known for word in asked) >= _TIDIED_SHARE * len(asked)
    is_turns = column.endswith(("messages", "conversation", "conversations"))
    in_prompt = belongs_in_prompt(column) and not is_turns
    places = "|".join(context if in_prompt else answers if _ANSWER_NAMES.fullmatch(column) else context + answers)
    return all(text in places for text in own)


def _words(text: str) -> str:
    """Returns the words in lower case, each with a space on both sides, so that one text can be found in another."""
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])
