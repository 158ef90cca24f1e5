"""Judges a column that a row's form does not use: it is bookkeeping, a copy, or content that would be lost.

Bookkeeping is what describes a row and is not meant for the model, such as its id, source or licence.
"""

import re
from typing import Any, NamedTuple

from .conversations.texts import PROSE_WORDS, count_words, texts_in
from .readers.column_names import with_aliases

_PROMPT_COLUMNS = with_aliases("text", "prompt", "instruction", "input", "system", "history", "tools", "messages")

# These patterns match a column's name in lower case, or its last word. A column that is named like a prompt or an
# answer holds content even if that is a single word.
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
_TIDIED_SHARE = 0.8  # see `is_copy`


class UsedText(NamedTuple):
    """The parts of a row that reach the model. Each is a text, or lists and objects that hold texts."""

    context: Any
    answers: Any
    is_conversation: bool = False  # whether the row was stored as messages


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
    if _TITLE_NAMES.fullmatch(column):
        min_words = _TITLE_WORDS
    elif _LABEL_NAMES.fullmatch(column):
        min_words = _LABEL_WORDS
    else:
        min_words = PROSE_WORDS
    for text in texts:
        words = count_words(text, min_words)
        # A `source` may name a data set, or it may be the sentence to translate.
        if words >= min_words or (column == "source" and words >= PROSE_WORDS and text.rstrip()[-1] in ".?!。"):
            return True
    return False


def is_copy(column: str, value: Any, used: UsedText) -> bool:
    """Returns whether a column only repeats what reaches the model in the place where its name says that it belongs."""
    texts = [text for text in map(_normalised, texts_in(value)) if text.strip()] or [_normalised(str(value))]
    context = [_normalised(text) for text in texts_in(used.context)]
    answers = [_normalised(text) for text in texts_in(used.answers)]
    if column == "text" and all(text in texts[0] for text in context + answers):  # Alpaca's renders the whole row
        return True
    if column == "prompt" and used.is_conversation:
        # UltraChat's `prompt` is its first message before that was tidied, so most of its words are enough.
        context_words = set(" ".join(context).split())
        words = " ".join(texts).split()
        return sum(word in context_words for word in words) >= _TIDIED_SHARE * len(words)

    if belongs_in_prompt(column) and not column.endswith(("messages", "conversation", "conversations")):
        originals = "|".join(context)
    elif _ANSWER_NAMES.fullmatch(column):
        originals = "|".join(answers)
    else:
        originals = "|".join(context + answers)
    return all(text in originals for text in texts)


def _normalised(text: str) -> str:
    """Returns the words in lower case, each with a space on both sides, so that one text can be found in another."""
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])
