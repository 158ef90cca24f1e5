"""The input of a batch job: its rows, and what each asks for."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, suggest
from ..inputs.records import ReadOptions
from ..inputs.text import Text
from ..inputs.text_formats import read_json
from ..inputs.tokenizer import Tokenizer
from .prompts import encode_chat, encode_prompt, encode_text
from .request import FIELDS, MAX_TOP_LOGPROBS, BadRequest, Sampling, check_number
from .scoring import RewardModel, as_plain_text

PASSED_ON = ("id", "custom_id")
_CHAT_ONLY = ("tools", "chat_template_kwargs")
GENERATION_FIELDS = (
    *FIELDS, *PASSED_ON, *_CHAT_ONLY, "prompt", "messages", "model", "n", "beam_width", "max_completion_tokens",
    "top_logprobs",
)  # fmt: skip
SCORE_FIELDS = (*PASSED_ON, *_CHAT_ONLY, "prompt", "messages", "completion")

# Bytes that are no text become a lone surrogate, so that they spoil only their own line.
codecs.register_error("meshlm.mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]
    problem: str = ""  # why it could not be read


def read_rows(file: Path) -> Iterator[Row]:
    """JSON Lines is read as it is needed. JSON whose values span lines is read whole, and must be valid as a whole."""
    try:
        with file.open("rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if (start := data.peek(4)[:4]) in (b"PK\x03\x04", b"PAR1"):
                raise UserError(f"--input: {file} is an archive, a workbook or Parquet. Save it as JSON Lines.")
            text = io.TextIOWrapper(data, json.detect_encoding(start), errors="meshlm.mark")
            stripped = (line.strip().lstrip("\ufeff") for line in text)  # joined files have a BOM at each joint
            lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
            for index, (number, line) in enumerate(lines):
                rows = _parse(f"line {number}", line)
                if index == 0 and rows and rows[0].problem and (line == "{" or line[:2] in ("[", "[{")):
                    data.seek(0)
                    whole = data.read()
                    records = read_json(Text(str(file), io.BytesIO(whole)), ReadOptions(max_row_bytes=len(whole)), None)
                    yield from (_row(each.where.removeprefix(f"{file}, "), each.values) for each in records)
                    return
                yield from rows
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"--input: {file} cannot be unpacked: {error}") from error


def _parse(where: str, line: str) -> list[Row]:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        return [Row(where, {}, f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")]
    except (RecursionError, ValueError):
        return [Row(where, {}, "the JSON is nested too deeply, or has a number that is too long.")]
    if isinstance(value, list) and (not value or isinstance(value[0], dict)):
        return [_row(f"{where}, row {number}", each) for number, each in enumerate(value, 1)]
    return [_row(where, value)]


def _row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(where, {}, f'expected an object such as {{"prompt": "Hello"}}, found {json.dumps(value)[:60]}.')
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        return Row(where, {}, "the text is not valid Unicode. Save the file as UTF-8.")
    except (RecursionError, ValueError):
        return Row(where, {}, "the JSON has NaN or an infinite number, or is nested too deeply.")
    return Row(where, {name: each for name, each in value.items() if each is not None})


def check_fields(row: Row, known: tuple[str, ...], kind: str) -> None:
    if row.problem:
        raise UserError(row.problem)
    for name in row.fields:
        if name not in known:
            raise BadRequest(repr(name[:40]), f"is not a field of {kind}.{suggest(name.lower(), known)}")


def scored_tokens(model: RewardModel, tokenizer: Tokenizer, fields: dict[str, Any]) -> list[int]:
    """A conversation, or a prompt and its completion, gets the ids of training. A prompt alone is taken as it is."""
    if not (model.templated and tokenizer.chat_template) and fields.keys() - set(PASSED_ON) == {"messages"}:
        match fields["messages"]:
            case [*prompt, {"role": "assistant", "content": str(answer)}] if as_plain_text(prompt) is not None:
                return model.encode(tokenizer, prompt, answer)
    tokens = prompt_tokens(tokenizer, fields, add_generation_prompt=False)
    if (completion := fields.get("completion")) is None:
        return tokens
    if "messages" in fields:
        raise BadRequest("completion", "goes with prompt. With messages, the answer is the last of them.")
    if isinstance(fields["prompt"], str):
        if not isinstance(completion, str):
            raise BadRequest("completion", "must be text, as the prompt is.")
        return model.encode(tokenizer, fields["prompt"], completion)
    if isinstance(completion, str):
        return tokens + encode_text(tokenizer, completion, "completion", add_special_tokens=False)
    if not isinstance(completion, list) or not all(type(token) is int for token in completion):
        raise BadRequest("completion", "must be text or a list of token ids.")
    return tokens + completion


def prompt_tokens(tokenizer: Tokenizer, fields: dict[str, Any], **defaults: Any) -> list[int]:
    """`defaults` are for the chat template's variables."""
    if ("prompt" in fields) == ("messages" in fields):
        raise UserError("a request needs either prompt or messages.")
    if "prompt" in fields:
        if extra := [name for name in _CHAT_ONLY if name in fields]:
            raise BadRequest(extra[0], "goes with messages, not with prompt.")
        return encode_prompt(tokenizer, fields["prompt"])
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict) or variables.keys() & {"self", "tokenizer", "messages", "tools"}:
        raise BadRequest("chat_template_kwargs", "must be an object, without self, tokenizer, messages or tools.")
    return encode_chat(tokenizer, fields["messages"], fields.get("tools"), **defaults | variables)


def sampling_of(defaults: Sampling, fields: dict[str, Any]) -> Sampling:
    """Takes the names of OpenAI's chat API too: max_completion_tokens, and logprobs=true with top_logprobs."""
    fields = dict(fields)
    if "max_completion_tokens" in fields:
        check_number("max_completion_tokens", limit := fields["max_completion_tokens"], int, 0)
        if fields.setdefault("max_tokens", limit) != limit:
            raise BadRequest("max_completion_tokens", "differs from max_tokens. Give one of them.")
    if "top_logprobs" in fields:
        check_number("top_logprobs", fields["top_logprobs"], int, 0, MAX_TOP_LOGPROBS)
        if fields.get("logprobs") is not True:
            raise BadRequest("top_logprobs", "needs logprobs to be true.")
    if isinstance(fields.get("logprobs"), bool):
        fields["logprobs"] = fields.get("top_logprobs", 0) if fields["logprobs"] else None
    if fields.get("prompt_logprobs") and fields.get("logprobs") is None:
        fields["logprobs"] = 0
    return defaults.updated(fields)
