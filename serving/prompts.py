"""Turns a request's prompt or conversation into the ids that training would give it."""

import contextlib
import json
from typing import Any

from ..errors import UserError
from ..inputs.chat import Message
from ..inputs.rows import parse_row
from ..inputs.tokenizer import Tokenizer
from .request import BadRequest


def encode_prompt(tokenizer: Tokenizer, prompt: str | list[int]) -> list[int]:
    """Text gets a BOS if the tokenizer adds one. Ids are taken as they are."""
    if isinstance(prompt, str):
        return encode_text(tokenizer, prompt, "prompt", add_special_tokens=True)
    if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
        raise BadRequest("prompt", "must be text or a list of token ids.")
    return list(prompt)


def encode_chat(tokenizer: Tokenizer, messages: Any, tools: Any = None, **template_kwargs: Any) -> list[int]:
    """The conversation up to where the assistant's next turn begins. Messages and tools are in OpenAI's form."""
    if not isinstance(messages, list) or not messages:
        raise BadRequest("messages", "must be a list of at least one message.")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRequest("tools", "must be a list of objects.")
    if special := template_kwargs.keys() & tokenizer.special_tokens.keys():
        raise BadRequest("chat_template_kwargs", f"cannot set {min(special)}.")
    options = {"add_generation_prompt": True, **template_kwargs}
    try:
        row = parse_row({"messages": messages}, paired=False, templated=True, columns={})
        assert isinstance(row.prompt, list)
        turns = [_with_parsed_arguments(message) for message in row.prompt]
        text = tokenizer.render(turns, tools, **options)
    except UserError as error:
        raise BadRequest("messages", f"cannot be used: {error}") from error

    without_tools = None
    if tools:
        with contextlib.suppress(UserError):  # a template that needs its tools does show them
            without_tools = tokenizer.render(turns, None, **options)
    if text == without_tools:
        raise BadRequest("tools", "cannot be used: this model's chat template does not show them to the model.")
    return encode_text(tokenizer, text, "messages", add_special_tokens=False)  # a template writes its own BOS


def encode_text(tokenizer: Tokenizer, text: str, field: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()  # JSON can hold half a surrogate pair, on which the tokenizer fails without saying why
    except UnicodeEncodeError as error:
        raise BadRequest(field, f"has {text[error.start]!a}, which is half of a character.") from None
    return tokenizer.encode(text, add_special_tokens)


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI sends a call's arguments as JSON text, which templates would quote a second time."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call.get("function") or call
        if isinstance(function.get("arguments"), str):
            try:
                function = {**function, "arguments": json.loads(function["arguments"].strip() or "{}")}
            except (ValueError, RecursionError):
                raise UserError(f"a tool call's arguments are not JSON: {function['arguments'][:60]!r}.") from None
        calls.append({**call, "function": function} if call.get("function") else function)
    return {**message, "tool_calls": calls} if calls else message


def encode_for_reward(
    tokenizer: Tokenizer, prompt: str | list[Message], completion: str, chat_template: bool = True
) -> list[int]:
    """The ids that reward training gives this answer. `chat_template` is as `data.chat_template`."""
    if isinstance(prompt, str) and not (chat_template and tokenizer.chat_template is not None):
        if (eos := tokenizer.special_tokens.get("eos_token")) is None:
            raise UserError("plain text must end in EOS, but the reward model's tokenizer names no eos_token.")
        return encode_text(tokenizer, prompt + completion.removesuffix(eos) + eos, "prompt", add_special_tokens=True)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = tokenizer.render([*messages, {"role": "assistant", "content": completion}])
    return encode_text(tokenizer, text, "prompt", add_special_tokens=False)  # a template writes its own BOS
