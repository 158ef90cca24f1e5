"""Writes a conversation through a chat template, turn by turn, and refuses it if the template loses any of it.

The truth for a turn is what serving does: the messages before it are rendered with the generation prompt, and the
model writes what follows. All messages here are in the one form of messages.py.
"""

import bisect
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import UserError
from ..tokenizer.chat_template import ChatTemplate, Message, Refused, common_length
from .dialect import Dialect, Endings
from .messages import is_trained
from .texts import is_prose, texts_in

_MARK, _NO_REASONING = "MeshlmMarkQzx", "MeshlmEmptyQzx"
_THINK_TAGS = re.compile(r"</?think>")
_INLINE_REASONING = re.compile(r"\s*+(?:<think>)?(.*?)</think>\s*+(.*)", re.DOTALL)
_EMPTY_REASONING = re.compile(r"\A\s*+(?:<think>\s*+)?</think>\s*")
_DOUBLED_REASONING = re.compile(r"</think>\s*<think>")
_OWN_REASONING = re.compile(r"reasoning_content|enable_thinking|[.'\"]thinking\b")  # in the source of a template
# Fields of a message that only some templates write. Any others, such as `name`, are taken for bookkeeping.
_CONTENT_FIELDS = ("context", "documents", "tool_plan", "functions", "function_calls")
_WHOLE_MESSAGES = 24  # a longer conversation is rendered in windows, since each turn's context would cost its length
_WINDOW_MESSAGES = 4  # before the previous trained turn
_MARGIN = 16  # characters


class Turn(NamedTuple):
    context: str  # as the server renders it
    answer: str  # what the model writes, through its end of turn
    merges: bool = False  # it begins with white space from the row, which may merge with the context's last token


class _Edit(NamedTuple):
    """A turn, with its context as a change to the previous turn's."""

    kept: int
    added: str
    answer: str


class TurnWriter:
    def __init__(
        self, template: ChatTemplate, dialect: Dialect, endings: Endings, tools: list[Any], variables: Mapping[str, Any]
    ):
        """`tools` and `variables` are those that the template has been given."""
        self._template, self._dialect, self._endings = template, dialect, endings
        self._tools, self._variables = tools, variables

    def prompt(self, messages: list[Message], add_generation_prompt: bool = True, strict: bool = True) -> str:
        """Returns the text before the next turn.

        A template may leave out earlier reasoning, and unless `strict`, the assistant's earlier text, a message's
        further fields and its own variables.
        """
        text = self._render(messages, add_generation_prompt)
        self._check_context(messages, range(len(messages)), _Search(text), strict)
        return text

    def whole(self, messages: list[Message], first: int) -> str:
        """Returns the conversation as one text, with all of each trained turn from message `first` on."""
        text = self.prompt(messages, add_generation_prompt=False)
        search = _Search(text)
        for index in range(first, len(messages)):
            if is_trained(messages[index]) and (part := search.missing(messages[index])):
                raise _lost(part, index, messages[index])
        return text

    def turns(self, messages: list[Message], first: int = 0) -> Iterator[Turn]:
        """Yields each trained turn from message `first` on."""
        indices = [index for index in range(first, len(messages)) if is_trained(messages[index])]
        if indices and not any(message["role"] == "user" for message in messages[: indices[0]]):
            indices = [index for index in indices if self._can_be_asked(messages, index)]
        edits = self._windowed(messages, indices) if len(messages) > _WHOLE_MESSAGES and indices else None
        context, checked = "", 0
        for index, edit in zip(indices, edits or self._exact(messages, indices), strict=True):
            context = context[: edit.kept] + edit.added
            self._check_context(messages, range(checked, index), _Search(context, edit.kept), strict=True)
            checked, opening = index + 1, messages[index]["content"][:1]
            yield Turn(context, edit.answer, merges=opening.isspace() and edit.answer.startswith(opening))

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        return self._template.render(self._dialect.adapt(messages), add_generation_prompt)

    def _context(self, before: list[Message]) -> str:
        if before:
            return self._render(before, add_generation_prompt=True)
        # Templates cannot render the empty conversation before an opening greeting.
        return self._render([{"role": "assistant", "content": _MARK}]).partition(_MARK)[0]

    def _can_be_asked(self, messages: list[Message], index: int) -> bool:
        """Some templates render nothing until a user has spoken. A greeting before that is then context only."""
        if any(message["role"] == "user" for message in messages[:index]):
            return True
        try:
            self._answer(messages[:index], messages[index], self._context(messages[:index]), index)
        except UserError:
            return False
        return True

    def _exact(self, messages: list[Message], indices: list[int]) -> Iterator[_Edit]:
        for index in indices:
            context = self._context(messages[:index])
            yield _Edit(0, context, self._answer(messages[:index], messages[index], context, index))

    def _windowed(self, messages: list[Message], indices: list[int]) -> list[_Edit] | None:
        """Returns the turns in linear time, or None if the template does not allow it.

        A turn changes the context as it changes that of a short conversation: the opening and the latest messages.
        A wrong change would stay in all later contexts, so the last one is held against its true rendering.
        """
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        opening = messages[: answers[0]]
        edits: list[_Edit] = []
        context, previous = "", 0
        try:
            opening_length = len(self._context(opening))
            for index in indices:
                for doublings in itertools.count():  # until the change stays within the window
                    start = answers[max(bisect.bisect(answers, previous - (_WINDOW_MESSAGES << doublings)) - 1, 0)]
                    is_whole, before = start == answers[0], opening + messages[start:index]
                    old = context if is_whole else self._context(opening + messages[start:previous])
                    common = common_length(old, new := self._context(before))
                    if is_whole or (common > opening_length + _MARGIN and context.endswith(old[common - _MARGIN :])):
                        break
                kept = len(context) - len(old) + common
                edits.append(_Edit(kept, new[common:], self._answer(before, messages[index], new, index)))
                context, previous = context[:kept] + new[common:], index
        except Refused:
            return None
        (last,) = self._exact(messages, indices[-1:])
        return edits if (context, edits[-1].answer) == (last.added, last.answer) else None

    def _answer(self, before: list[Message], message: Message, context: str, index: int) -> str:
        """Returns what the model must write after `context` to have said all of `message`."""
        unmatched, text = self._after_context(before, message, context)
        # A template that reads reasoning only from its field closes an empty block before one that is in the content.
        is_doubled = _DOUBLED_REASONING.search(context[-_MARGIN:] + text) and "</think>" in message["content"]
        if unmatched or is_doubled or _Search(text).missing(message):
            text = self._respell(before, message, context, index)
            if part := _Search(text).missing(message):
                raise _lost(part, index, message)
        endings = [token for token in (self._endings.text, self._endings.call) if token]
        if any(token in text for token in endings):
            return text
        if (ending := self._endings.call if "tool_calls" in message else self._endings.text) is None:
            raise UserError(
                "the model could not end its turn: the chat template has no token for it, nor is there EOS."
            )
        return text + ending

    def _respell(self, before: list[Message], message: Message, context: str, index: int) -> str:
        """Writes a turn that the template drops a part of, or that does not continue its generation prompt.

        Both come from reasoning: templates read it from a field or from <think> tags, remove it from turns that are
        over, and open or close a block of it in the generation prompt.
        """
        reasoning, content = message.get("reasoning_content", ""), message["content"]
        if not reasoning and (inline := _INLINE_REASONING.fullmatch(content)):
            reasoning, content = inline.groups()
        reasoning = reasoning.strip()
        bare = {name: value for name, value in message.items() if name != "reasoning_content"} | {"content": content}
        source = self._template.source
        takes_tags = "think>" in source or not _OWN_REASONING.search(source)
        is_open, is_closed = (context.rstrip().endswith(tag) for tag in ("<think>", "</think>"))

        # A mark stands in for empty reasoning, so that the template closes the block in its own way.
        spellings = [bare | {"reasoning_content": reasoning or _NO_REASONING}]
        if reasoning and takes_tags and not is_closed:
            spellings.append(bare | {"content": f"<think>\n{reasoning}\n</think>\n\n{content}"})
        for spelling in spellings:
            unmatched, text = self._after_context(before, spelling, context)
            if not unmatched and not _Search(text).missing(spelling) and (reasoning or is_open):
                return text.replace(_NO_REASONING, "")

        unmatched, text = self._after_context(before, bare, context)
        if is_open:
            return f"{reasoning}\n</think>\n\n{_EMPTY_REASONING.sub('', text)}"
        if not reasoning:
            return text
        if takes_tags and not unmatched and not is_closed:
            return f"<think>\n{reasoning}\n</think>\n\n{_EMPTY_REASONING.sub('', text)}"
        raise UserError(
            f"message {index + 1} has reasoning, for which the chat template leaves no room. If the template has a"
            " switch for it, set that, as in --config.data.chat_template_kwargs.enable_thinking=True. Otherwise remove"
            " the reasoning with data.format, or set tokenizer.chat_template to another template."
        )

    def _after_context(self, before: list[Message], message: Message, context: str) -> tuple[str, str]:
        """Returns the ends of `context` and of the rendering with `message`, from where they differ at that turn."""
        text = self._render([*before, message])
        if text.startswith(context):
            return "", text[len(context) :]
        # They may also differ further back, as where the system prompt moves. So both are read from a mark on.
        if before:
            content = before[-1]["content"]
            end = len(content.rstrip())  # so that a template which trims it still does
            marked = [*before[:-1], before[-1] | {"content": content[:end] + _MARK + content[end:]}]
            _, in_context, context = self._context(marked).rpartition(_MARK)
            _, in_text, text = self._render([*marked, message]).rpartition(_MARK)
            if not (in_context and in_text):
                raise UserError(
                    "cannot tell where the chat template begins the assistant's turn. Use another template."
                )
        common = common_length(context, text)
        if common < len(context) and (tag := re.search(r"<[^<>\s]*\Z", context[:common])):
            common = tag.start()  # <think> and </think> have no beginning in common
        return context[common:], text[common:]

    def _check_context(self, messages: list[Message], indices: range, search: "_Search", strict: bool) -> None:
        for index in indices:
            message = messages[index]
            if not strict:
                message = {name: value for name, value in message.items() if name not in _CONTENT_FIELDS}
            if message["role"] == "assistant":
                inline = _INLINE_REASONING.fullmatch(content := message["content"] if strict else "")
                message = message | {"content": inline[2] if inline else content, "reasoning_content": ""}
            if part := search.missing(message):
                raise _lost(part, index, message)
        if indices.start:
            return
        if not all(search.has(name) for name in map(_tool_name, self._tools)):
            raise LostTools("the chat template does not show the tools to the model. " + _OTHER_TEMPLATE)
        for name, value in self._variables.items() if strict else ():
            if not all(search.has(text) for text in texts_in(value) if is_prose(text)):  # a switch is no text
                raise UserError(f"the chat template leaves out {name} of chat_template_kwargs. {_OTHER_TEMPLATE}")


class LostTools(UserError):
    """The template leaves out the definitions of the tools."""


_OTHER_TEMPLATE = "Remove that from the conversation, or set tokenizer.chat_template to a template that writes it."


class _Search:
    """Looks for the pieces of a conversation in its rendering. They mostly come in order, which keeps that linear."""

    def __init__(self, text: str, start: int = 0):
        self._text, self._at = text, start

    def missing(self, message: Message) -> str | None:
        """Returns the name of a part of the message that the text lacks, if there is one."""
        functions = [call["function"] for call in message.get("tool_calls", ())]
        parts = {
            "reasoning": [message.get("reasoning_content", "")],
            "tool calls": [
                text for each in functions for text in (each["name"], *texts_in(each["arguments"], with_keys=True))
            ],
            "text": [message["content"]],
        }
        parts |= {name: list(texts_in(message[name])) for name in _CONTENT_FIELDS if name in message}
        return next((part for part, pieces in parts.items() if not all(map(self.has, pieces))), None)

    def has(self, piece: str) -> bool:
        """A template may trim, quote or escape a piece, so it is enough that all of its words are there."""
        if self._find(piece.strip()):
            return True
        words = re.findall(r"\w+", _THINK_TAGS.sub(" ", re.sub(r"\\u[0-9a-fA-F]{4}|\\.", " ", piece)))
        return all(self._find(word) or self._find(ascii(word)[1:-1].replace("\\x", "\\u00")) for word in words)

    def _find(self, piece: str) -> bool:
        if (at := self._text.find(piece, self._at)) < 0 and (at := self._text.rfind(piece)) < 0:
            return False
        self._at = at
        return True


def _tool_name(tool: Any) -> str:
    function = tool.get("function") or tool if isinstance(tool, dict) else {}
    return str(function.get("name", "")) if isinstance(function, dict) else ""


def _lost(part: str, index: int, message: Message) -> UserError:
    return UserError(
        f"the chat template leaves out the {part} of message {index + 1} ({message['role']}). {_OTHER_TEMPLATE}"
    )
