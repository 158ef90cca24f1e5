"""JSON and plain text, a row at a time. A cursor's first item is a place in the text."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...errors import UserError
from .records import (
    Cursor,
    Piece,
    ReadOptions,
    Record,
    Repeated,
    check_nesting,
    make_record,
    merge_columns,
    too_deep,
    too_large,
    written_number,
)
from .text import Text

_WRAPPERS = ("data", "rows", "records", "items", "examples")
_WRAPPED = re.compile(rf'"({"|".join(_WRAPPERS)})"\s*:\s*(?=\[\s*\{{)')
PIECE = 2**15  # characters of a text file that are tokenized together
# Where tokens end whatever comes next, surest first: before a space between words, and where a word ends.
_CUTS = (re.compile(r"(?<=[^\W_])(?= [^\W_])"), re.compile(r"(?<=[^\W_])(?=[\s,.;!?。，、])"))


class _TooLarge(Exception):
    pass


class _RowDecoder(json.JSONDecoder):
    """With `as_written`, it keeps what `json` loses: a number's digits, and the earlier value of a repeated key."""

    def __init__(self, as_written: bool):
        hooks: dict[str, Any] = {"parse_float": written_number, "object_pairs_hook": self._merge}
        super().__init__(**hooks if as_written else {})
        self._saw_repeats = False

    def record(self, where: str, row: Any, after: Cursor) -> Record:
        """Returns the row's record. A column with a repeated key deep inside is `Repeated` as a whole."""
        record = make_record(where, row, after)
        if self._saw_repeats:
            check_nesting(row, where)
            for name, value in record.values.items():
                if not isinstance(value, Repeated) and (first := _reading(value, 0)) != (last := _reading(value, -1)):
                    record.values[name] = Repeated((first, last))
        return record

    def _merge(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = merge_columns(pairs)
        self._saw_repeats |= len(merged) < len(pairs)
        return merged


def _reading(value: Any, index: int) -> Any:
    """Returns the value with that one of the values of each repeated key."""
    if isinstance(value, Repeated):
        return _reading(value[index], index)
    if isinstance(value, dict):
        return {name: _reading(each, index) for name, each in value.items()}
    return [_reading(each, index) for each in value] if isinstance(value, list) else value


def read_json(
    text: Text, options: ReadOptions, cursor: Cursor, may_wrap: bool = True, as_written: bool = True
) -> Iterator[Record]:
    """Any run of JSON objects and arrays of objects, so that the extension need not tell JSON from JSON Lines."""
    limit, decoder = options.max_row_bytes, _RowDecoder(as_written)
    _, array, done = cursor or (None, None, 0)
    if array:
        yield from _read_array(text, decoder, limit, array[0], array[1], done)
    while opening := text.next_visible():
        line, place = text.line, text.place()
        if opening == "[":
            yield from _read_array(text, decoder, limit, line, False, 0)
            continue
        may_wrap = may_wrap and line == 1 and opening == "{"
        try:
            value = _take_value(text, decoder, limit, line if opening == "{" else None)
        except _TooLarge:
            if not (may_wrap and (wrapped := _WRAPPED.search(text.buffer, text.at, text.at + 2**16))):
                raise too_large(f"{text.name}, line {line}", limit) from None
            text.take(wrapped.end() - text.at)
            yield from _read_array(text, decoder, limit, 1, True, 0)
            continue
        rows = next((value[each] for each in _WRAPPERS if isinstance(value.get(each), list)), 0) if may_wrap else 0
        if isinstance(rows, list) and not text.next_visible():
            for number, row in enumerate(rows[done:], done + 1):
                yield decoder.record(f"{text.name}, row {number}", row, [place, None, number])
        else:
            yield decoder.record(f"{text.name}, line {line}", value, [text.place(), None, 0])


def _read_array(text: Text, decoder: _RowDecoder, limit: int, line: int, wrapped: bool, done: int) -> Iterator[Record]:
    """From the opening bracket on, or from the end of row `done`."""
    name = text.name if line == 1 else f"{text.name}, line {line}"
    for number in itertools.count(done + 1):
        if (sign := text.next_visible()) not in (("[",) if number == 1 else (",", "]")):
            found = repr(text.buffer[text.at : text.at + 20]) if sign else "the end of the file"
            raise UserError(f"{text.name}, line {text.line}: not valid JSON: expected ',' or ']', found {found}.")
        text.take(1)
        if sign == "]" or (text.next_visible() == "]" and number == 1 and text.take(1)):
            break
        try:
            row = _take_value(text, decoder, limit, None)
        except _TooLarge:
            raise too_large(f"{name}, row {number}", limit) from None
        yield decoder.record(f"{name}, row {number}", row, [text.place(), [line, wrapped], number])
    if wrapped:  # only the wrapper's other fields may follow; otherwise it was a row
        text.need(limit)
        try:
            json.loads('{"":0' + text.take(text.left))
        except (ValueError, RecursionError):
            raise too_large(f"{text.name}, line 1", limit) from None


def _take_value(text: Text, decoder: _RowDecoder, limit: int, blamed: int | None) -> Any:
    """`blamed` is the line to name, since an unclosed row is noticed only on the next one."""
    text.need(64)  # a number that is cut short would still parse
    while True:
        try:
            value, end = decoder.raw_decode(text.buffer, text.at)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or error.pos > len(text.buffer) - 16:
                if (had := text.left) > limit:
                    raise _TooLarge from None
                if text.need(min(2 * had, limit) + 1) or text.left > had:
                    continue
            start = len(error.doc) - text.left
            line = text.line + error.doc.count("\n", start, error.pos)
            cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
            near = error.doc[max(start, error.pos - 20) : error.pos + 20]
            raise UserError(f"{text.name}, line {blamed or line}: not valid JSON: {cause}, near {near!r}.") from error
        except RecursionError:
            raise too_deep(f"{text.name}, line {text.line}") from None
        except ValueError as error:
            raise UserError(f"{text.name}, line {text.line}: a number is too long. Write it as text.") from error
        if end - text.at > limit:
            raise _TooLarge
        text.take(end - text.at)
        return value


def read_documents(text: Text, options: ReadOptions, cursor: Cursor) -> Iterator[Record]:
    """A text file that has a separator."""
    while text.need(1):
        where = f"{text.name}, line {text.line}"
        document = text.take_through(options.separator, options.max_row_bytes + len(options.separator))
        if len(document := document.removesuffix(options.separator)) > options.max_row_bytes:
            raise too_large(where, options.max_row_bytes, f"Check data.separator={options.separator!r}")
        yield Record(where, {"text": document.strip("\n")}, [text.place()], plain=True)


def read_pieces(text: Text, options: ReadOptions, cursor: Cursor, first: bool, last: bool) -> Iterator[Record]:
    """A text file that is one document. `first` and `last` say whether `text` has its start and its end."""
    before = cursor[1] if cursor else "" if first else "a"  # a block begins after a letter
    follows, most = cursor is not None, PIECE if options.pieces else options.max_row_bytes
    while text.need(1):
        count = most
        if more := text.need(most + 2):
            if not options.pieces:
                raise too_large(text.name, most, "filter and map see a text file whole. Set data.separator")
            cuts = (cut.search(text.buffer, text.at + most // 2, text.at + most) for cut in _CUTS)
            count = next((found.start() - text.at for found in cuts if found), most)
        taken, piece = text.take(count if more else text.left), Piece(before, follows, last and not more)
        before, follows = taken[-32:], True
        yield Record(text.name, {"text": taken}, [text.place(), before], plain=True, piece=piece)
