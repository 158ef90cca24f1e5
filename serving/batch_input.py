"""Reads the input file of a batch job. `batch_lines.py` checks what each request in it asks for."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..inputs.readers.code_pages import check_code_page, find_code_page
from ..inputs.readers.opening import open_bytes
from ..inputs.readers.records import ReadOptions, check_nesting, too_large_error
from ..inputs.readers.text import TextReader
from ..inputs.readers.text_formats import read_json

# Bytes that are no text become a lone surrogate, so that they spoil only their own line.
codecs.register_error("meshlm.mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


class BatchRequest(NamedTuple):
    """A JSON object of the input, without its nulls."""

    where: str  # its place in the file, such as "line 3"
    fields: dict[str, Any]
    problem: str = ""  # why it could not be read, if it could not


def read_requests(
    file: Path, max_row_bytes: int = ReadOptions.max_row_bytes, encoding: str = ""
) -> Iterator[BatchRequest]:
    """Yields the requests. A bad line of JSON Lines spoils only itself; other JSON must be valid as a whole."""
    if encoding:
        check_code_page(encoding)

    def code_page() -> str:
        with open_bytes(str(file)) as stream:
            return find_code_page(stream, encoding)

    with open_bytes(str(file)) as stream:
        text = TextReader(str(file), stream, code_page, errors="meshlm.mark")
        if _is_json_lines(text, max_row_bytes):
            while text.next_visible():
                where = f"line {text.line}"
                line = text.take_through("\n", max_row_bytes).removesuffix("\n")
                if len(line) > max_row_bytes:
                    raise too_large_error(f"{file}, {where}", max_row_bytes)
                yield from _parse_line(line.rstrip(), where=where)
            return
        for record in read_json(text, ReadOptions(max_row_bytes), None, as_written=False):
            yield _as_request(record.values, where=record.where.removeprefix(f"{file}, "))


def _is_json_lines(text: TextReader, max_row_bytes: int) -> bool:
    """Returns False if the first line opens an array or an object that it does not close within the limit."""
    if text.next_visible() not in ("[", "{"):
        return True
    line = text.peek_through("\n", max_row_bytes).rstrip()
    if line != "{" and not re.match(r"\[\s*(\{|$)", line):
        return True
    return len(line) <= max_row_bytes and not any(request.problem for request in _parse_line(line, where="")[:1])


def _parse_line(line: str, where: str) -> list[BatchRequest]:
    """Returns the request on a line, or all of them if the line is an array of requests."""
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        return [BatchRequest(where, {}, f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")]
    except (RecursionError, ValueError):
        return [BatchRequest(where, {}, "the JSON is nested too deeply, or has a number that is too long.")]
    if isinstance(value, list) and (not value or isinstance(value[0], dict)):
        return [_as_request(item, where=f"{where}, row {number}") for number, item in enumerate(value, 1)]
    return [_as_request(value, where=where)]


def _as_request(value: Any, where: str) -> BatchRequest:
    """Returns a JSON value as a request. It must be an object that can be written as JSON in UTF-8 again."""
    try:
        check_nesting(value, "the request")
    except UserError as error:
        return BatchRequest(where, {}, str(error))
    if not isinstance(value, dict):
        problem = f'expected an object such as {{"prompt": "Hello"}}, found {json.dumps(value)[:60]}.'
        return BatchRequest(where, {}, problem)
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        return BatchRequest(where, {}, "the text is not valid Unicode. Save the file as UTF-8.")
    except ValueError:
        return BatchRequest(where, {}, "the JSON has NaN or an infinite number, or is nested too deeply.")
    return BatchRequest(where, {name: item for name, item in value.items() if item is not None})
