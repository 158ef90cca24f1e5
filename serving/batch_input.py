"""The input of a batch job: its rows, and what each asks for."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, suggest
from ..inputs.readers.code_pages import check_code_page, find_code_page
from ..inputs.readers.opening import open_bytes
from ..inputs.readers.records import ReadOptions, check_nesting, too_large
from ..inputs.readers.text import Text
from ..inputs.readers.text_formats import read_json
from ..inputs.tokenizer.tokenizer import Tokenizer
from .engine.request import FIELDS, MAX_TOP_LOGPROBS, BadRequest, Sampling, check_number
from .prompts import encode_chat, encode_prompt, encode_text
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


def read_rows(file: Path, max_row_bytes: int = ReadOptions.max_row_bytes, encoding: str = "") -> Iterator[Row]:
    """Yields the requests. A bad line of JSON Lines spoils only itself; other JSON must be valid as a whole."""
    if encoding:
        check_code_page(encoding)

    def code_page() -> str:
        with open_bytes(str(file)) as stream:
            return find_code_page(stream, encoding)

    with open_bytes(str(file)) as stream:
        text = Text(str(file), stream, code_page, errors="meshlm.mark")
        if _is_json_lines(text, max_row_bytes):
            while text.next_visible():
                where, line = f"line {text.line}", text.take_through("\n", max_row_bytes).removesuffix("\n")
                if len(line) > max_row_bytes:
                    raise too_large(f"{file}, {where}", max_row_bytes)
                yield from _parse(where, line.rstrip())
            return
        for record in read_json(text, ReadOptions(max_row_bytes), None, as_written=False):
            yield _row(record.where.removeprefix(f"{file}, "), record.values)


def _is_json_lines(text: Text, max_row_bytes: int) -> bool:
    """Returns False if the first line opens an array or an object that it does not close within the limit."""
    if text.next_visible() not in ("[", "{"):
        return True
    line = text.peek_through("\n", max_row_bytes).rstrip()
    if line != "{" and not re.match(r"\[\s*(\{|$)", line):
        return True
    return len(line) <= max_row_bytes and not any(row.problem for row in _parse("", line)[:1])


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
    try:
        check_nesting(value, "the request")
    except UserError as error:
        return Row(where, {}, str(error))
    if not isinstance(value, dict):
        return Row(where, {}, f'expected an object such as {{"prompt": "Hello"}}, found {json.dumps(value)[:60]}.')
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        return Row(where, {}, "the text is not valid Unicode. Save the file as UTF-8.")
    except ValueError:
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
