"""The one way from a conversation to tokens, for training, serving, evaluation and rollouts.

messages.py ─► escape control tokens ─► turns.py, in the template's dialect ─► segments ─► ids, or a tree of them
"""

import dataclasses
import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ..tokenizer.chat_template import ChatTemplate, Message, on_date
from ..tokenizer.tokenizer import Tokenizer
from .control_tokens import ControlTokens, any_of
from .dialect import Dialect, Endings, framing_text, learn_dialect, learn_endings, probe_calls, probe_result
from .messages import is_trained
from .turns import Turn, TurnWriter

_Use = Literal["served prompt", "prompt", "whole", "turns"]
_Shape = tuple[tuple[str, bool, bool, int, bool], ...]  # role, has text, has reasoning, calls, has weight 0
_REASONING_TAGS = ("<think>", "</think>")  # prompts ask for these by name, so there they stay the model's own tokens
_REMEMBERED_SHAPES = 2**16
_CODECS: "weakref.WeakKeyDictionary[Tokenizer, Codec]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # in the one form of messages.py
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the template's, such as enable_thinking
    date: str = ""  # in ISO form, for a template that writes one; empty for today


def codec_for(tokenizer: Tokenizer) -> "Codec":
    """Returns the codec of a tokenizer that has a chat template. The template is probed only once."""
    if tokenizer not in _CODECS:
        _CODECS[tokenizer] = Codec(weakref.proxy(tokenizer))
    return _CODECS[tokenizer]


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids with which training ends an answer: the template's ends of turn, and EOS."""
    tokens = codec_for(tokenizer).stop_tokens if tokenizer.chat_template is not None else []
    ids = [tokenizer.eos_id, *map(tokenizer.backend.token_to_id, tokens)]
    return [index for index in dict.fromkeys(ids) if index is not None]


class Codec:
    """Its texts hold placeholders for control tokens that a message spells, so only `encode` may tokenize them."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.backend.get_added_tokens_decoder().values() if token.content.strip()]
        find_tokens, eos = any_of(token.content for token in added).findall, tokenizer.special_tokens.get("eos_token")
        self._learnt: dict[str, tuple[Dialect, Endings]] = {}  # by the template's source; one may be for tools only
        around_turns, around_results = set(), set()
        for template in (tokenizer.template(), tokenizer.template(tools=[{}])):
            if template.source not in self._learnt:
                template = ChatTemplate(template.source, tokenizer.special_tokens)
                dialect = learn_dialect(template)
                self._learnt[template.source] = dialect, learn_endings(template, dialect, find_tokens, eos)
                turns, results = framing_text(template, dialect)
                around_turns |= set(find_tokens(turns))
                around_results |= set(find_tokens(results))
        ends = [token for _, endings in self._learnt.values() for token in (endings.text, endings.call) if token]
        self.stop_tokens = list(dict.fromkeys(ends))
        named = [tokenizer.special_tokens.get(name) for name in ("bos_token", "eos_token")]
        known = {token.content for token in added} - set(_REASONING_TAGS)
        framing = known & {*around_turns, *ends, *named}
        control = framing | known & (around_results | {token.content for token in added if token.special})
        self.tokens = ControlTokens(tokenizer.backend, control, framing)
        self._kept_whole: set[int] = set()  # hashes of the shapes that lose nothing, since a shape may be large

    def prompt(self, conversation: Conversation, add_generation_prompt: bool = True, served: bool = False) -> str:
        """Returns the text before the assistant's next turn. A `served` one may lose the assistant's earlier text."""
        writer, messages = self._prepare(conversation)
        text = writer.prompt(messages, add_generation_prompt, strict=not served)
        self._check(conversation, "served prompt" if served else "prompt", int(add_generation_prompt))
        return text

    def whole(self, conversation: Conversation, first: int = 0) -> str:
        """Returns the conversation as one text, as it is scored. The turns from message `first` on lose nothing."""
        writer, messages = self._prepare(conversation)
        text = writer.whole(messages, first)
        self._check(conversation, "whole", first)
        return text

    def turns(self, conversation: Conversation, first: int = 0) -> Iterator[Turn]:
        """Yields each trained turn from message `first` on, with the context that serving would give it."""
        writer, messages = self._prepare(conversation)
        yield from writer.turns(messages, first)
        self._check(conversation, "turns", first)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of one of this codec's texts. Nothing is added, since a template writes its own BOS."""
        ids = self.tokens.encode(segments := self.tokens.split(text))
        return [index for segment in segments for index in ids[segment]]

    def trains_trailing(self, conversation: Conversation) -> bool:
        """Returns whether the template's {% generation %} tags, if any, cover what follows an end of turn."""
        return self._learnt[self._tokenizer.template(conversation.tools).source][1].trains_trailing

    def _prepare(self, conversation: Conversation) -> tuple[TurnWriter, list[Message]]:
        tools = self.tokens.escape(conversation.tools)
        variables = self.tokens.escape(dict(conversation.variables))
        template = self._tokenizer.template(tools, on_date(conversation.date) | variables)
        dialect, endings = self._learnt[template.source]
        messages = []
        for message in conversation.messages:
            content, by_assistant = dialect.join(message["content"]), message["role"] == "assistant"
            for token in self.stop_tokens if by_assistant else ():  # the template writes the end of the turn itself
                content = content.rstrip().removesuffix(token) if content.rstrip().endswith(token) else content
            messages.append(self.tokens.escape(message | {"content": content}, by_assistant))
        return TurnWriter(template, dialect, endings, tools or [], variables), messages

    def _check(self, conversation: Conversation, use: _Use, argument: int) -> None:
        """Refuses a conversation whose shape the template does not keep whole. `argument` is the one that `use` took.

        A short piece, such as "4", may be in a rendering by chance. So each shape is also written with marks.
        """
        shape = tuple(
            (
                message["role"],
                bool(message["content"].strip()),
                "reasoning_content" in message,
                len(message.get("tool_calls", ())),
                message["role"] == "assistant" and not is_trained(message),
            )
            for message in conversation.messages
        )
        variables = json.dumps(dict(conversation.variables), default=str)
        case = (shape, bool(conversation.tools), variables, use, argument)
        if hash(case) not in self._kept_whole:
            self._write_marks(*case)
            if len(self._kept_whole) >= _REMEMBERED_SHAPES:
                self._kept_whole.clear()
            self._kept_whole.add(hash(case))

    def _write_marks(self, shape: _Shape, has_tools: bool, variables: str, use: _Use, argument: int) -> None:
        """Raises if the template loses any part of a conversation of this shape."""
        messages: list[Message] = []
        results = 0
        for number, (role, has_text, has_reasoning, calls, is_context) in enumerate(shape):
            message = probe_result("", results) if role == "tool" else {"role": role}
            results = results + 1 if role == "tool" else 0
            message |= probe_calls(*(f"Call{number}x{call}qz" for call in range(calls))) if calls else {}
            message |= {"reasoning_content": f"Thought{number}qz"} if has_reasoning else {}
            message |= {"weight": 0} if is_context else {}
            messages.append(message | {"content": f"Text{number}qz" if has_text else ""})
        parameters = {"type": "object", "properties": {"value": {"type": "string", "description": "Any."}}}
        tool = {"type": "function", "function": {"name": "Toolqz", "description": "Any.", "parameters": parameters}}
        writer, messages = self._prepare(Conversation(messages, [tool] if has_tools else None, json.loads(variables)))
        if use == "turns":
            for _ in writer.turns(messages, first=argument):
                pass
        elif use == "whole":
            writer.whole(messages, first=argument)
        else:
            writer.prompt(messages, add_generation_prompt=bool(argument), strict=use == "prompt")
