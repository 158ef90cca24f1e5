"""What a chat template expects of its messages, and how it ends a turn. Both are learnt by rendering probes.

A template is a black box: a probe has a mark in each field, and its rendering shows what became of them.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..tokenizer.chat_template import GENERATION_END, ChatTemplate, JsonText, Message, Refused, common_length
from .messages import JoinedParts

# Letters only, so that `tojson` and `trim` leave them alone.
_A, _B, _C, _D = (f"MeshlmProbe{letter}qz" for letter in "ABCD")
PROBE_FUNCTION = "probe"
_QUESTION: Message = {"role": "user", "content": "Question"}
_ANSWER: Message = {"role": "assistant", "content": _A}

FindTokens = Callable[[str], list[str]]  # from a text to the added tokens in it


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The form in which one template needs its messages. The defaults are what most take."""

    content_as_parts: bool = False  # it reads only lists of parts, as those of vision models do
    part_joiner: str = "\n"
    trims_parts: bool = False
    has_developer: bool = False
    one_system: bool = False  # it would lose or refuse a second system message at the start
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # it writes tool calls only where the content is null
    quotes_results: bool = False  # it writes every tool result as JSON, so that JSON text would be quoted twice

    def join(self, content: str) -> str:
        """Returns content that came in parts as the template itself would join them."""
        if not isinstance(content, JoinedParts):
            return content
        return self.part_joiner.join(part.strip() if self.trims_parts else part for part in content.parts)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Returns messages of the one form (see messages.py) as the template needs them."""
        if not self.has_developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        if self.one_system and len(opening) > 1:
            merged = {"role": "system", "content": "\n\n".join(message["content"] for message in opening)}
            messages = [merged, *messages[len(opening) :]]
        return [self._adapt(message) for message in messages]

    def _adapt(self, message: Message) -> Message:
        message = dict(message)
        if reasoning := message.get("reasoning_content"):
            message["thinking"] = message["reasoning"] = reasoning
        if self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        elif self.quotes_results and message["role"] == "tool":
            message["content"] = _marked_if_json(message["content"])
        if "tool_calls" in message and self.null_beside_calls:
            message["content"] = message["content"] or None
        if "tool_calls" in message and self.arguments_as_text:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return message


class Endings(NamedTuple):
    """The tokens at which the assistant's turn is over."""

    text: str | None  # None if the template writes no such token and the tokenizer has no EOS
    call: str | None  # after tool calls
    trains_trailing: bool  # false where {% generation %} tags leave out the white space that follows


def learn_dialect(template: ChatTemplate) -> Dialect:
    dialect = Dialect()

    def render(*messages: Message, **changes: Any) -> str:
        return _render(template, dataclasses.replace(dialect, **changes), messages)

    if _A not in render(_QUESTION | {"content": _A}) and _A in render(
        _QUESTION | {"content": _A}, content_as_parts=True
    ):
        dialect = Dialect(content_as_parts=True)

    parts = [{"type": "text", "text": text} for text in (f"{_A} ", _B)]
    joined = re.search(f"{_A}( ?)(\\s*){_B}", _render(template, Dialect(), [_QUESTION | {"content": parts}]))
    if joined:
        dialect = dataclasses.replace(dialect, part_joiner=joined[2], trims_parts=not joined[1])

    # Most templates write any role that they are given, also one that their model has never seen.
    knows_developer = re.search(r"""["']developer["']""", template.source) is not None
    developer = knows_developer and _A in render({"role": "developer", "content": _A}, _QUESTION, has_developer=True)
    systems = render({"role": "system", "content": _A}, {"role": "system", "content": _B}, _QUESTION)
    dialect = dataclasses.replace(dialect, has_developer=developer, one_system=not (_A in systems and _B in systems))

    for as_text, as_null in itertools.product((False, True), repeat=2):
        text = render(_QUESTION, probe_calls(_A), arguments_as_text=as_text, null_beside_calls=as_null)
        if _A in text and str({"value": _A}) not in text:  # that is how Python writes an object, and not JSON
            dialect = dataclasses.replace(dialect, arguments_as_text=as_text, null_beside_calls=as_null)
            break

    exchange, result = (_QUESTION, probe_calls(_A), probe_result(json.dumps({"value": _B}))), json.dumps({"value": _B})
    quotes = json.dumps(result) in render(*exchange) and result in render(*exchange, quotes_results=True)
    return dataclasses.replace(dialect, quotes_results=quotes)


def learn_endings(template: ChatTemplate, dialect: Dialect, find_tokens: FindTokens, eos: str | None) -> Endings:
    """Finds the token that ends a turn: one that follows all of its content, and that no part within it ends with."""

    def after(mark: str, *messages: Message) -> str:
        return _render(template, dialect, (_QUESTION, *messages)).partition(mark)[2]

    def within(*messages: Message) -> Collection[str]:
        """Returns the tokens between a turn's reasoning or first call, and its last piece of content."""
        text = _render(template, dialect, (_QUESTION, *messages))
        return find_tokens(between[0]) if (between := re.search(f"(?s)({_C}|{_D}).*{_A}", text)) else []

    last, followed = after(_A, _ANSWER), after(_A, _ANSWER, _QUESTION)
    inner = within(_ANSWER | {"reasoning_content": _C})
    in_both = [token for token in find_tokens(last[: common_length(last, followed)]) if token not in inner]
    at_the_end = [token for token in find_tokens(last) if token not in inner]
    # GLM writes nothing after a turn. Its model ends one by opening the next speaker's.
    text_end = eos if eos in in_both else next(iter(in_both or at_the_end or find_tokens(followed)), eos)

    call, calls = probe_calls(_A), probe_calls(_D, _A)
    last, followed = after(_A, call), after(_A, call, probe_result(_B)).partition(_B)[0]
    inner = within(calls | {"reasoning_content": _C})
    at_the_end = [token for token in find_tokens(last + after(_A, calls)) if token not in inner]
    opening_next = find_tokens(followed[common_length(last, followed) :])[:1]
    call_end = text_end if text_end in at_the_end else next(reversed(at_the_end or opening_next), text_end)

    tagged = (
        _render(template, dialect, (_QUESTION, _ANSWER), mark_tags=True) if "endgeneration" in template.source else ""
    )
    _, has_tags, trailing = tagged.rpartition(GENERATION_END)
    return Endings(text=text_end, call=call_end, trains_trailing=not (has_tags and trailing))


def framing_text(template: ChatTemplate, dialect: Dialect) -> tuple[str, str]:
    """Returns what the template writes around the turns of a plain conversation, and around a tool's result."""
    turns = [_QUESTION, _ANSWER, _QUESTION]
    plain = _render(template, dialect, [{"role": "system", "content": "System"}, *turns])
    plain += _render(template, dialect, turns)
    called = _render(template, dialect, [_QUESTION, probe_calls(_A)])
    answered = _render(template, dialect, [_QUESTION, probe_calls(_A), probe_result(_B)])
    return plain, answered[common_length(called, answered) :]


def probe_calls(*values: str) -> Message:
    """Returns a turn with a call for each value. Mistral demands ids of nine letters or digits."""
    functions = [{"name": PROBE_FUNCTION, "arguments": {"value": value}} for value in values]
    calls = [{"type": "function", "id": f"call{at:05}", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def probe_result(content: str, call: int = 0) -> Message:
    return {"role": "tool", "content": content, "name": PROBE_FUNCTION, "tool_call_id": f"call{call:05}"}


def _render(template: ChatTemplate, dialect: Dialect, messages: Collection[Message], mark_tags: bool = False) -> str:
    """Returns a probe's rendering, which is empty if the template refuses it."""
    try:
        return template.render(dialect.adapt(list(messages)), mark_tags=mark_tags)
    except Refused:
        return ""


def _marked_if_json(text: str) -> str:
    try:
        return JsonText(text) if isinstance(json.loads(text), dict | list) else text
    except (ValueError, RecursionError):
        return text


def _with_text_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
