"""A row's columns under our names, and an account of those that its form does not use.

A column that carries content is used, or the row is refused. Bookkeeping is left out, and listed.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..errors import UserError, suggest
from .records import Repeated
from .token_rows import ID_COLUMNS

# Each column, and the other names that are read as it when it is absent.
COLUMNS = {
    "text": (),
    "messages": ("conversations", "conversation"),
    "prompt": (),
    "completion": ("output", "response", "answer"),
    "instruction": ("question",),
    "input": ("context",),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "system": ("system_prompt", "system_message"),
    "history": (),
    "tools": ("functions",),
    "chat_template_kwargs": (),
}
CANONICAL = {alias: name for name, aliases in COLUMNS.items() for alias in (name, *aliases)}
_LEADING = {"text", "messages", "prompt", "instruction"}  # each can hold what the model is asked
_ANSWERS = {"completion", "chosen", "rejected"}

_MEDIA = re.compile(r"(image|img|audio|video)s?(_(url|path|file|bytes)s?)?|pixel_values")
# By the last word of a name. These carry content however short they are.
_CONTENT_NAMES = {
    *("answers", "choices", "document", "documents", "explanation", "hint", "options", "passage", "passages", "query"),
    *("rationale", "reasoning", "replies", "children", "reply", "schema", "solution", "summary", "target", "thinking"),
}
# These are bookkeeping, unless they hold more than a title's worth of prose.
_BOOKKEEPING_NAMES = {
    *("annotator", "at", "author", "by", "category", "categories", "dataset", "date", "difficulty", "domain", "file"),
    *(
        "filename",
        "id",
        "label",
        "labels",
        "lang",
        "language",
        "level",
        "licence",
        "license",
        "model",
        "name",
        "origin",
    ),
    *("path", "rating", "reviewer", "score", "source", "split", "status", "subject", "subset", "tag", "tags", "time"),
    *("timestamp", "title", "topic", "type", "url", "version"),
}
_METADATA_NAMES = {"meta", "metadata", "info"}
_TITLE_WORDS = 40
_PROSE_WORDS = 3
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,3}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")  # some scripts have no spaces
_COPIED_SHARE = 0.8  # of a column's words. UltraChat's prompt is its first message, before that was tidied


class Columns:
    """Reading a value by one of our names counts its column as used."""

    def __init__(self, values: Mapping[str, Any], mapping: Mapping[str, str], ignored: Collection[str] = ()):
        """`mapping` is `data.columns`, and `ignored` is `data.ignore_columns`."""
        self._names = list(values)
        self._stored = _by_plain_name(values)
        self._ignored = {name.strip().lower() for name in ignored}
        self._used: set[str] = set()
        self._found: dict[str, tuple[str, Any]] = {}  # by our name: the stored column, and the value
        for ours, theirs in mapping.items():
            self._found[CANONICAL[ours]] = self._follow(theirs)
        mapped = {column for column, _ in self._found.values()}
        # A mapped column must not lose to one that is merely present.
        displaced = _LEADING if self._found.keys() & _LEADING else set()
        self._ignored |= {alias for alias, name in CANONICAL.items() if name in self._found} - mapped
        for alias, name in CANONICAL.items():
            is_free = alias in self._stored and alias not in mapped | self._ignored and name not in displaced
            if is_free and (name not in self._found or is_empty(self._found[name][1])):
                self._found[name] = alias, self._stored[alias]

    def __contains__(self, name: str) -> bool:
        """Returns whether the row has a value under our `name`. It may be empty text, but not null."""
        return name in self._found and not _is_null(self._found[name][1])

    def __getitem__(self, name: str) -> Any:
        column, value = self._found[name]
        if isinstance(value, Repeated):
            raise UserError(f"several columns are named {column}, letter case apart, and they differ. Rename one.")
        self._used.add(column)
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def peek(self, name: str) -> Any:
        """Returns a value without counting it as used."""
        return self._found[name][1] if name in self else None

    def has_column(self, name: str) -> bool:
        """Returns whether the row has such a column, even if it is null here."""
        return name in self._found

    def stored(self, column: str) -> Any:
        return None if column in self._ignored else self._stored.get(column)

    def set_aside(self, *names: str) -> None:
        """Leaves out columns that serve another objective, such as `rejected` in SFT."""
        self._ignored |= {self._found[name][0] for name in names if name in self._found}

    def account(self, used: Any, prompt_only: bool = False) -> tuple[str, ...]:
        """Returns the columns that are left out, and refuses the row if one carries content.

        `used` holds the texts that reach the model. With `prompt_only`, answers and unknown columns are for rewards.
        """
        unused = [column for column in self._stored if column not in self._used]
        for column in unused:
            value = self._stored[column]
            if column in self._ignored or is_empty(value):
                continue
            if _MEDIA.fullmatch(column):
                raise UserError(
                    f"the column {column} holds images, audio or video, which are not supported. {_hint(column)}"
                )
            if prompt_only and CANONICAL.get(column, "completion") in _ANSWERS:
                continue
            if _carries_content(column, value) and not _is_copy(column, value, used):
                shown, read = (
                    next(_texts(value), "") or str(value),
                    [name for name in self._stored if name in self._used],
                )
                raise UserError(
                    f"the column {column} ({shown[:40]!r}) would be left out, as this row is read from"
                    f" {', '.join(read)}. To train on it, map it with data.columns, as in {_example(column, read)}, or"
                    f" build the row with data.format. {_hint(column)}"
                )
        return () if prompt_only else tuple(unused)

    def unrecognised(self, need: str, wanted: Collection[str] = ()) -> UserError:
        """Returns the error for a row that lacks what `need` says, with a guess at which of `wanted` is misspelt."""
        stored = {
            name: self._stored[name.strip().lower()] for name in self._names if name.strip().lower() in self._stored
        }
        has = ", ".join(f"{name} (null)" if _is_null(value) else name for name, value in list(stored.items())[:40])
        wanted = wanted or [alias for alias, name in CANONICAL.items() if name not in self]
        unknown = [column for column in self._stored if column not in CANONICAL][:40]
        near = [f" Unknown column {column}.{hint}" for column in unknown if (hint := suggest(column, wanted))]
        mapping = "data.columns maps our names to others, as in prompt=NAME,completion=NAME."
        return UserError(f"{need}; this row has: {has}.{''.join(near[:2])} {mapping}")

    def _follow(self, path: str) -> tuple[str, Any]:
        """Returns the column and the value that a name stands for. Dots lead into objects and lists."""
        name = path.strip().lower()
        column, *steps = [name] if name in self._stored else name.split(".")
        if column not in self._stored:
            hint = suggest(path, self._names) or f" It has: {', '.join(self._names[:40])}."
            raise UserError(f"data.columns names the column {path!r}, which this row lacks.{hint}")
        value = self._stored[column]
        for step in steps:
            if isinstance(value, dict) and step in (fields := {str(key).lower(): item for key, item in value.items()}):
                value = fields[step]
            elif isinstance(value, list) and re.fullmatch(r"-?\d+", step):
                value = value[int(step)] if -len(value) <= int(step) < len(value) else None  # as an empty cell
            elif value is not None:
                raise UserError(f"data.columns names {path!r}, but {str(value)[:60]!r} has no {step!r}.")
        return column, value


def check_columns(columns: Mapping[str, str], key: str = "data.columns") -> None:
    known = ID_COLUMNS if set(columns) <= set(ID_COLUMNS) else CANONICAL
    for name in columns:
        if name not in known:
            hint = suggest(name, CANONICAL) or f" It maps our names ({', '.join(COLUMNS)}) to the file's."
            raise UserError(f"{key}: unknown name {name!r}.{hint}")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return _is_null(value) or (isinstance(value, list | tuple | dict | bytes) and not value)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes a missing cell as NaN


def _by_plain_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by their names in lower case, with OpenAI's `input` of a pair taken apart."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        name = str(name).strip().lower()
        found[name] = Repeated((found[name], value)) if name in found and found[name] != value else value
    if isinstance(inner := found.get("input"), dict) and "messages" in inner and "messages" not in found:
        del found["input"]
        found |= _by_plain_name(inner)
    return found


def _carries_content(column: str, value: Any) -> bool:
    last_word = ["", *re.findall(r"[a-z]+", column)][-1]
    if column in CANONICAL or column in _CONTENT_NAMES:
        return True
    if last_word in _METADATA_NAMES:
        return False
    if last_word in CANONICAL.keys() - {"chosen", "rejected"} | _CONTENT_NAMES and any(map(str.strip, _texts(value))):
        return True
    least = _TITLE_WORDS if last_word in _BOOKKEEPING_NAMES else _PROSE_WORDS
    return any(len(_WORD.findall(text, 0, 100 * least)) >= least for text in _texts(value))


def _is_copy(column: str, value: Any, used: Any) -> bool:
    """Returns whether a column only repeats what reaches the model, or like Alpaca's `text` is a rendering of it."""
    own, others = list(_texts(value)), list(_texts(used))
    if column == "text" and own and all(word in own[0] for text in others for word in text.split()[:20]):
        return True
    if len(own) == 1 and own[0].strip() in map(str.strip, others):
        return True
    words = [word for text in own for word in re.findall(r"\w+", text.casefold())]
    if len(words) < _PROSE_WORDS and CANONICAL.get(column) not in _LEADING | {"input"}:
        return False  # so few may be there by chance
    known = {word for text in others for word in re.findall(r"\w+", text.casefold())}
    return bool(words) and sum(word in known for word in words) >= _COPIED_SHARE * len(words)


def _texts(value: Any) -> Iterator[str]:
    """Yields the texts in a value, without the roles of any messages."""
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in ("role", "from")]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _example(column: str, used: Collection[str]) -> str:
    """Returns a likely `data.columns` for a row in which `column` would be left out."""
    if "text" in used:
        return f"prompt=text,completion={column}"
    return f"instruction=prompt,input={column}" if "prompt" in used else f"input={column}"


def _hint(column: str) -> str:
    return f"To leave it out, add --config.data.ignore_columns={column}."
