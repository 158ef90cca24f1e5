"""A row's columns under our names, and an account of those that its form does not use.

A column that carries content is used, or the row is refused. Bookkeeping is left out, and listed.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import UserError, suggest
from .bookkeeping import Used, belongs_in_prompt, carries_content, is_copy, is_media
from .conversations.texts import texts_in
from .readers.column_names import COLUMNS, with_aliases
from .readers.records import Repeated
from .token_rows import ID_COLUMNS

CANONICAL = {alias: name for name in COLUMNS for alias in with_aliases(name)}  # from any name to the standard one
_LEADING = {"text", "messages", "prompt", "instruction"}  # each can hold what the model is asked
_ANSWERS = {"completion", "chosen", "rejected"}
_NAMED_COLUMNS = 40  # in one error


class Columns:
    """Reading a value by one of our names counts its column as used."""

    def __init__(self, values: Mapping[str, Any], mapping: Mapping[str, str], ignored: Collection[str] = ()):
        """`mapping` is `data.columns`, and `ignored` is `data.ignore_columns`."""
        self._names = list(values)
        self._stored = _by_plain_name(values)
        self._ignored: set[str] = set()
        self.ignore(ignored)
        self._used: set[str] = set()
        self._nested: set[str] = set()  # the fields of objects that `mapping` leads into, by their dotted names
        self._found: dict[str, tuple[str, Any]] = {}  # by our name: the stored column, and the value
        for ours, theirs in mapping.items():
            self._found[CANONICAL[ours]] = self._follow(theirs)
        named = set(self._found)
        mapped = {column for column, _ in self._found.values()}
        # A mapped column must not lose to one that is merely present.
        displaced = _LEADING if self._found.keys() & _LEADING else set()
        replaced = {alias for alias, name in CANONICAL.items() if name in self._found.keys() & _ANSWERS}
        self._ignored |= (replaced | self._found.keys()) - mapped
        for alias, name in CANONICAL.items():
            is_free = alias in self._stored and alias not in mapped | self._ignored and name not in displaced
            if is_free and name not in named and (name not in self._found or is_empty(self._found[name][1])):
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
        """Returns a value by the row's own name for it, or None if that column is absent or ignored."""
        return None if column in self._ignored else self._stored.get(column)

    def set_aside(self, *names: str) -> None:
        """Leaves out columns that serve another objective, such as `rejected` in SFT."""
        self._ignored |= {self._found[name][0] for name in names if name in self._found}

    def ignore(self, columns: Collection[str]) -> None:
        """Leaves out these columns, by the row's own names, whatever they hold."""
        self._ignored |= {column.strip().lower() for column in columns}

    def account(self, used: Used, prompt_only: bool = False) -> tuple[str, ...]:
        """Returns the columns that are left out, and refuses the row if any carries content.

        With `prompt_only`, those that do not belong in a prompt are for the rewards.
        """
        unused = {column: value for column, value in self._stored.items() if column not in self._used}
        filled = [column for column, value in unused.items() if column not in self._ignored and not is_empty(value)]
        if media := [column for column in filled if is_media(column)]:
            raise UserError(
                f"the column {media[0]} holds images, audio or video, which are not supported. {_hint(media)}"
            )
        filled = [column for column in filled if not prompt_only or belongs_in_prompt(column)]
        filled = [column for column in filled if column in CANONICAL or carries_content(column, unused[column])]
        if lost := [column for column in filled if not is_copy(column, unused[column], used)]:
            shown = next(texts_in(unused[lost[0]]), "") or str(unused[lost[0]])
            more = f", and so would {', '.join(lost[1:_NAMED_COLUMNS])}" if lost[1:] else ""
            read = [column for column in self._stored if column in self._used]
            raise UserError(
                f"the row is read from {', '.join(read)}, so the column {lost[0]} ({shown[:40]!r}) would be left"
                f" out{more}. To train on it, map it with data.columns, as in {_example(lost[0], read)}, or build the"
                f" row with data.format. {_hint(lost)}"
            )
        return () if prompt_only else tuple(column for column in unused if column not in self._nested)

    def unrecognised(self, need: str, wanted: Collection[str] = ()) -> UserError:
        """Returns the error for a row that lacks what `need` says, with a guess at which of `wanted` is misspelt."""
        stored = {
            name: self._stored[name.strip().lower()] for name in self._names if name.strip().lower() in self._stored
        }
        has = ", ".join(
            f"{name} (null)" if _is_null(value) else name for name, value in list(stored.items())[:_NAMED_COLUMNS]
        )
        wanted = wanted or [alias for alias, name in CANONICAL.items() if name not in self]
        unknown = [column for column in self._stored if column not in CANONICAL][:_NAMED_COLUMNS]
        near = [f" Unknown column {column}.{hint}" for column in unknown if (hint := suggest(column, wanted))]
        mapping = "data.columns maps our names to others, as in prompt=NAME,completion=NAME."
        return UserError(f"{need}; this row has: {has}.{''.join(near[:2])} {mapping}")

    def _follow(self, path: str) -> tuple[str, Any]:
        """Returns the column and the value that a name stands for. Dots lead into objects and lists."""
        name = path.strip().lower()
        column, *steps = [name] if name in self._stored.keys() - self._nested else name.split(".")
        if column not in self._stored:
            hint = suggest(path, self._names) or f" It has: {', '.join(self._names[:_NAMED_COLUMNS])}."
            raise UserError(f"data.columns names the column {path!r}, which this row lacks.{hint}")
        value = self._stored[column]
        for depth, step in enumerate(steps):
            if isinstance(value, dict) and step in (fields := {str(key).lower(): item for key, item in value.items()}):
                value, prefix = fields[step], ".".join([column, *steps[:depth]])
                # The fields beside it are accounted for as columns are.
                beside = {f"{prefix}.{key}": item for key, item in fields.items()}
                self._stored |= beside
                self._nested |= beside.keys()
                self._ignored.add(f"{prefix}.{step}")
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


def _example(column: str, used: Collection[str]) -> str:
    """Returns a likely `data.columns` for a row in which `column` would be left out."""
    if "text" in used:
        return f"prompt=text,completion={column}"
    return f"instruction=prompt,input={column}" if "prompt" in used else f"input={column}"


def _hint(columns: list[str]) -> str:
    return f"To leave it out, add --config.data.ignore_columns={','.join(columns[:_NAMED_COLUMNS])}."
