"""Chat templates: sandboxed rendering as in transformers, and where the assistant's turns lie in the result."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ..errors import UserError

Message = dict[str, Any]
Span = tuple[int, int]  # start and end, in characters

# Letters only, so that `tojson` and `trim` leave them alone.
_MARK, _OPEN, _CLOSE = "MeshlmMarkQzx", "MeshlmOpenQzx", "MeshlmCloseQzx"
_TAGS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_ADD_TAGS = "Give a template that wraps assistant turns in {% generation %} tags, or set data.train_on=all."


class ChatTemplate:
    """A Jinja template with the variables that it sees beside the messages: special tokens, tools and options."""

    def __init__(self, source: str, variables: Mapping[str, Any]):
        self._source = source
        self._variables = {"tools": None, "documents": None, **variables}
        self.has_generation_tags = _has_tags(source)

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        return self._render(messages, add_generation_prompt, mark_tags=False)

    def tagged_spans(self, messages: list[Message], text: str) -> list[Span]:
        """What the template's {% generation %} blocks write in `text`, which is the rendered conversation."""
        pieces = re.split(f"{_OPEN}|{_CLOSE}", self._render(messages, False, mark_tags=True))
        if "".join(pieces) != text:
            raise UserError("the chat template changes the output of its {% generation %} blocks after writing it.")
        spans, at = [], 0
        for index, piece in enumerate(pieces):
            if index % 2:
                spans.append((at, at + len(piece)))
            at += len(piece)
        return spans

    def assistant_spans(self, messages: list[Message], text: str) -> list[Span]:
        """For each assistant turn, all that the template writes in `text` after that turn's generation prompt."""
        spans: list[Span] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if index:
                start = self._end_of(messages, index, text, add_generation_prompt=True)
            else:  # templates cannot render the empty conversation before an opening greeting
                start = common_length(text, self.render([{**message, "content": _MARK}, *messages[1:]]))
            end = len(text) if index == len(messages) - 1 else self._end_of(messages, index + 1, text)
            if end <= start or (spans and start < spans[-1][1]):
                raise UserError(f"cannot tell where the chat template writes message {index + 1}. {_ADD_TAGS}")
            spans.append((start, end))
        return spans

    def _end_of(self, messages: list[Message], count: int, text: str, add_generation_prompt: bool = False) -> int:
        """Where the first `count` messages end in `text`."""
        beginning = self.render(messages[:count], add_generation_prompt)
        if text.startswith(beginning):
            return len(beginning)
        # The template writes a turn differently once others follow: Qwen3 drops its reasoning, Mistral moves the
        # system prompt. A mark near the end of the last message gives a point to compare the two renderings from.
        marked = [*messages[: count - 1], _with_mark(messages[count - 1]), *messages[count:]]
        whole, beginning = self.render(marked), self.render(marked[:count], add_generation_prompt)
        if _MARK not in whole or _MARK not in beginning or whole.replace(_MARK, "") != text:
            raise UserError(f"cannot tell where the chat template ends message {count}. {_ADD_TAGS}")
        at = whole.index(_MARK)
        return at + common_length(text[at:], beginning.partition(_MARK)[2].replace(_MARK, ""))

    def _render(self, messages: list[Message], add_generation_prompt: bool, mark_tags: bool) -> str:
        template = compile_template(self._source, mark_tags)
        messages = [_standard(message) for message in messages]
        try:
            return template.render(self._variables, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template is a program, and can raise anything on input it does not expect
            raise UserError(f"the chat template refused the conversation: {error}") from error


@functools.lru_cache(maxsize=32)
def compile_template(source: str, mark_tags: bool = False) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.extend(generation_format=f"{_OPEN}{{}}{_CLOSE}" if mark_tags else "{}")
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from error


class _Generation(jinja2.ext.Extension):
    """The {% generation %} block, with which a template says what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_write"), [], [], body).set_lineno(line)

    def _write(self, caller: Callable[[], str]) -> str:
        return self.environment.generation_format.format(caller())  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=32)
def _has_tags(source: str) -> bool:
    return bool(_TAGS.search(re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL)))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _standard(message: Message) -> Message:
    """The message without null fields, and with its reasoning under each name that templates look for."""
    message = {name: value for name, value in message.items() if value is not None}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _with_mark(message: Message) -> Message:
    """The message with a mark after its last tool's name or, without tool calls, after its last visible character."""
    if calls := message.get("tool_calls"):
        function = calls[-1].get("function") or calls[-1]
        function = {**function, "name": f"{function.get('name')}{_MARK}"}
        last = {**calls[-1], "function": function} if calls[-1].get("function") else function
        return {**message, "tool_calls": [*calls[:-1], last]}
    content = message.get("content") or ""
    at = len(content.rstrip())
    return {**message, "content": content[:at] + _MARK + content[at:]}


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common beginning of two texts, conversations or lists of ids."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
