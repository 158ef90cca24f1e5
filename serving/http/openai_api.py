"""OpenAI's two completion APIs: from a request's JSON to sequences, and from their updates to the reply's JSON."""

import dataclasses
import functools
import json
import math
import secrets
import time
from collections.abc import Collection
from typing import Any, ClassVar

from ...errors import suggest
from ...inputs.tokenizer.tokenizer import Tokenizer
from ..engine.request import (
    FIELDS,
    MAX_TOP_LOGPROBS,
    Backend,
    BadRequest,
    TokenLogprob,
    Update,
    check_number,
    check_request,
    text_format,
)
from ..prompts import encode_chat, encode_prompt
from ..tool_calls import ToolCallParser

MAX_ECHOED = 2_000_000  # log-probabilities of prompts, alternatives included, which are all held in memory
Json = dict[str, Any]

_COMMON = {*FIELDS, "model", "n", "stream", "stream_options"} - {"prompt_logprobs"}
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# Not supported, except with the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "functions": [[]],
    "function_call": ["none"],
    "reasoning_effort": [],
    "prompt_logprobs": [False],
    "use_beam_search": [False],
    "length_penalty": [1],
    "min_tokens": [0],
    "skip_special_tokens": [True],
}
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it: JSON has no infinity


def check_fields(body: Json, known: Collection[str]) -> None:
    for name, value in body.items():
        if value is None or name in known or name in _HARMLESS or value in _NEUTRAL.get(name, ()):
            continue
        if name not in _NEUTRAL:
            raise BadRequest(name[:60], f"is not a parameter that this route supports.{suggest(name[:60], known)}")
        raise BadRequest(
            name, "is not supported" + "".join(f", except as {json.dumps(v)}" for v in _NEUTRAL[name]) + "."
        )


def field(body: Json, name: str, default: Any) -> Any:
    """A value of the same type as the default, which stands in for null."""
    value = default if body.get(name) is None else body[name]
    if not isinstance(value, type(default)):
        kinds = {bool: "true or false", dict: "an object", list: "a list", str: "text"}
        raise BadRequest(name, f"must be {kinds[type(default)]}.")
    return value


def encode_conversation(tokenizer: Tokenizer, body: Json, tools: list[Any], max_length: int | None = None) -> list[int]:
    variables = field(body, "chat_template_kwargs", {})
    if taken := variables.keys() & {"self", "tokenizer", "messages", "tools"}:
        raise BadRequest("chat_template_kwargs", f"cannot set {min(taken)}.")
    variables = {"add_generation_prompt": field(body, "add_generation_prompt", True), **variables}
    return encode_chat(tokenizer, body.get("messages"), tools, max_length, **variables)


class Exchange:
    """One request and its reply. A streamed choice and a whole one are both made by `_choice`, so they agree."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the name of a whole reply, and of a chunk

    def __init__(self, backend: Backend, body: Json, name: str, max_queue: int, adapter: str = ""):
        self._defaults = dataclasses.replace(backend.defaults, adapter=adapter)
        self._backend, self._max_queue = backend, max_queue
        self._tokenizer = text_format(backend, adapter).tokenizer
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False)
        self._label = functools.cache(functools.partial(_label, self._tokenizer, self._anchor))
        self._n = 1 if body.get("n") is None else body["n"]
        self.stream: bool = field(body, "stream", False)
        self.include_usage: bool = field(field(body, "stream_options", {}), "include_usage", False)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[self.stream],
            "created": int(time.time()),
            "model": adapter or name,
        }
        self.prompt_tokens = self.completion_tokens = 0
        self._read(body)

    def _read(self, body: Json) -> None:
        raise NotImplementedError

    def _choice(self, index: int, update: Update) -> Json:
        raise NotImplementedError

    def _plan(self, prompts: list[Any], fields: Json) -> None:
        """Choice `index` answers prompt `index // n`."""
        self._sampling = self._defaults.updated(fields)
        choices = self._sampling.choices(self._n)
        if (count := len(prompts) * len(choices)) > self._max_queue:
            name = "prompt" if len(prompts) > 1 else "n"
            raise BadRequest(name, f"asks for {count} sequences, and the server holds at most {self._max_queue}.")
        self.sequences = []
        for prompt in prompts:
            ids = encode_prompt(self._tokenizer, prompt, self._backend.max_length)
            check_request(self._backend, ids, self._sampling)
            self.prompt_tokens += len(ids)
            self.sequences += [(ids, choice) for choice in choices]
        entries = self.prompt_tokens * len(choices) * (1 + (self._sampling.logprobs or 0))
        if self._sampling.prompt_logprobs and entries > MAX_ECHOED:
            raise BadRequest("echo", f"asks for {entries:,} log-probabilities; one request may have {MAX_ECHOED:,}.")

    def chunk(self, index: int, update: Update) -> Json:
        self.completion_tokens += len(update.token_ids)
        usage = {"usage": None} if self.include_usage else {}
        return {**self._head, "choices": [self._choice(index, update)], **usage}

    def whole(self, results: list[Update]) -> Json:
        """With no results, the chunk that ends a stream with its usage."""
        self.completion_tokens += sum(len(result.token_ids) for result in results)
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        choices = [self._choice(index, result) for index, result in enumerate(results)]
        return {**self._head, "choices": choices, "usage": {**usage, "total_tokens": sum(usage.values())}}


@dataclasses.dataclass
class _Cursor:
    """How far into a choice's text its tokens have come."""

    at: int = 0
    partial: list[int] = dataclasses.field(default_factory=list)  # tokens that end within a character


class Completion(Exchange):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def _read(self, body: Json) -> None:
        check_fields(body, {*_COMMON, "prompt", "echo"})
        prompt: Any = body.get("prompt")
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        self._prompts: list[Any] = prompt if is_batch else [prompt]
        self._echo = field(body, "echo", False)
        self._cursors: dict[int, _Cursor] = {}
        logprobs = None if body.get("logprobs") is False else body.get("logprobs")
        self._plan(
            self._prompts, {**body, "logprobs": logprobs, "prompt_logprobs": self._echo and logprobs is not None}
        )

    def _choice(self, index: int, update: Update) -> Json:
        ids, echoed = self.sequences[index][0], ""
        if self._echo and index not in self._cursors:
            prompt = self._prompts[index // self._n]
            echoed = prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)
        cursor = self._cursors.setdefault(index, _Cursor())
        choice = {"index": index, "text": echoed + update.text, "logprobs": None, "finish_reason": update.finish_reason}
        if self._sampling.logprobs is None:
            return choice

        offsets = []
        if update.prompt_logprobs:
            offsets = [self._advance(cursor, token, skip_special_tokens=False) for token in ids]
            # Counted from the end, because the text lacks the BOS or the space that the tokenizer put first.
            offsets = [max(0, offset + len(echoed) - cursor.at) for offset in offsets]
            cursor.at = len(echoed)
        offsets += [self._advance(cursor, entry.token, skip_special_tokens=True) for entry in update.logprobs]
        entries = [*(update.prompt_logprobs or ()), *update.logprobs]
        logprobs = {
            "tokens": [self._label(entry.token if entry else ids[0])[0] for entry in entries],
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }
        return {**choice, "logprobs": logprobs}

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(self._label(token)[0], _finite(logprob))  # of two that read alike, the likelier
        return top

    def _advance(self, cursor: _Cursor, token: int, skip_special_tokens: bool) -> int:
        at = cursor.at
        cursor.partial.append(token)
        text = _text(self._tokenizer, self._anchor, cursor.partial, skip_special_tokens)
        if not text.endswith("\ufffd") or len(cursor.partial) >= 8:
            cursor.at, cursor.partial = at + len(text), []
        return at


class Chat(Exchange):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _read(self, body: Json) -> None:
        own = {"messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs", "add_generation_prompt"}
        check_fields(body, {*_COMMON, *own, "tools", "tool_choice", "parallel_tool_calls"})
        fields = {**body, "logprobs": None}
        if body.get("max_completion_tokens") is not None:
            fields["max_tokens"] = body["max_completion_tokens"]
            check_number("max_completion_tokens", fields["max_tokens"], int, 0, 2**31)
        top = 0 if body.get("top_logprobs") is None else body["top_logprobs"]
        check_number("top_logprobs", top, int, 0, MAX_TOP_LOGPROBS)
        if field(body, "logprobs", False):
            fields["logprobs"] = top
        elif top:
            raise BadRequest("top_logprobs", "needs logprobs to be true.")

        tools = _tools(body)
        self._names = {tool["function"]["name"] for tool in tools}
        self._parsers: dict[int, ToolCallParser] = {}
        self._plan([encode_conversation(self._tokenizer, body, tools, self._backend.max_length)], fields)

    def _choice(self, index: int, update: Update) -> Json:
        message: Json = {} if index in self._parsers else {"role": "assistant"}
        parser = self._parsers.setdefault(index, ToolCallParser(self._names))
        message["content"], reason = parser.push(update.text) if self._names else update.text, update.finish_reason
        if reason:
            rest, calls = parser.finish()
            message["content"] += rest
            for number, call in enumerate(calls):
                entry = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                message.setdefault("tool_calls", []).append({"index": number, **entry} if self.stream else entry)
            if calls:
                message["content"], reason = message["content"] or None, "tool_calls" if reason == "stop" else reason

        logprobs = None
        if self._sampling.logprobs is not None:
            content = [
                {**self._entry(entry.token, entry.logprob), "top_logprobs": [self._entry(*top) for top in entry.top]}
                for entry in update.logprobs
            ]
            logprobs = {"content": content}
        key = "delta" if self.stream else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": reason}

    def _entry(self, token: int, logprob: float) -> Json:
        label, utf8 = self._label(token)
        return {"token": label, "logprob": _finite(logprob), "bytes": utf8}


def _tools(body: Json) -> list[Json]:
    """The tools that the model may call. Whatever needs constrained decoding is refused."""
    tools, choice = field(body, "tools", []), body.get("tool_choice")
    if choice not in (None, "auto", "none"):
        raise BadRequest("tool_choice", 'must be "auto" or "none": the model cannot be made to call a tool.')
    if choice == "none":
        return []
    for tool in tools:
        function = tool.get("function") if isinstance(tool, dict) and tool.get("type") == "function" else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRequest("tools", 'must each be {"type": "function", "function": {"name": ...}}.')
        if function.get("strict"):
            raise BadRequest("tools", "cannot be strict: the arguments are not held to the schema.")
    if not field(body, "parallel_tool_calls", True) and tools:
        raise BadRequest("parallel_tool_calls", "cannot be false: the model is not held to one call.")
    return tools


def _text(tokenizer: Tokenizer, anchor: list[int], ids: list[int], skip_special_tokens: bool = False) -> str:
    """Decoded after another token, because some tokenizers drop the space that begins a text."""
    return tokenizer.decode(anchor + ids, skip_special_tokens, clean_up=False)[len(tokenizer.decode(anchor)) :]


def _label(tokenizer: Tokenizer, anchor: list[int], token: int) -> tuple[str, list[int] | None]:
    """A token's text and bytes. Parts of characters would all read alike, so they go by their ids."""
    text = _text(tokenizer, anchor, [token])
    return (f"token_id:{token}", None) if not text or "\ufffd" in text else (text, list(text.encode()))


def _finite(logprob: float) -> float:
    return float(logprob) if math.isfinite(logprob) else _IMPOSSIBLE
