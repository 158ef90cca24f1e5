"""Brings the messages of a row or a request to a standard form, which is the same for training and for serving.

role                system, developer, user, assistant or tool
content             text, which may be empty; a tool's result that is an object becomes JSON
reasoning_content   text, if there is any
tool_calls          [{"type": "function", "function": {"name": text, "arguments": an object}}], if there are any
weight              0, if the turn is context and is not trained

Other fields, such as `name` and `tool_call_id`, go to the template as they are.
"""

import json
import re
from typing import Any

from ...errors import UserError, suggest
from ..readers.records import WrittenNumber, check_nesting, too_deep_error
from ..tokenizer.chat_template import Message

MAX_MESSAGES = 100_000
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "bing", "bard", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_CALL_FIELDS = ("id", "call_id", "type", "index", "function", "name")
_WEIGHTS = ("weight", "train", "training", "loss_mask")
_MEDIA = ("image", "images", "image_url", "audio", "video")
_BRANCHES = ("replies", "children")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_NAMES_A_ROLE = re.compile(rf"""["']role["']\s*:|["']from["']\s*:\s*["']({"|".join(_ROLE_OF)})["']""", re.IGNORECASE)


class JoinedParts(str):
    """Content that came in parts, joined by line breaks. It keeps the parts, as a template may join them otherwise."""

    parts: list[str]


def read_messages(value: Any, name: str) -> list[Message]:
    """Returns a list of messages, which may be written as JSON text, in the standard form. `name` is for errors."""
    messages = read_structure(value, name, list) or []
    if len(messages) > MAX_MESSAGES:
        raise UserError(f"{name} has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}.")
    return [_read_message(message, f"message {number} of {name}") for number, message in enumerate(messages, 1)]


def holds_messages(value: Any) -> bool:
    """Returns whether a value is messages, or messages as JSON text, as in a table's cell. Other JSON is an answer."""
    if isinstance(value, str):
        return bool(_OPENS_MESSAGES.match(value) and _NAMES_A_ROLE.search(value))
    return isinstance(value, list | dict)


def read_transcript(text: str) -> list[Message] | None:
    """Returns the turns of a text in hh-rlhf's form, "\\n\\nHuman: …\\n\\nAssistant: …", and None for another."""
    before, *parts = _SPEAKER.split(text) if text.lstrip().startswith("Human:") else [text]
    if before or "Assistant" not in parts[::2]:
        return None
    messages: list[Message] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        role = _ROLE_OF[speaker.lower()]
        if messages and messages[-1]["role"] == role:  # many templates demand that the speakers take turns
            content = f"{messages.pop()['content']}\n\n{content}"
        messages.append({"role": role, "content": content.strip()})
    return messages


def is_trained(message: Message) -> bool:
    """Returns whether this is a turn of the assistant's that is trained: by its weight, or else if it says anything."""
    says = message["content"].strip() or "reasoning_content" in message or "tool_calls" in message
    return message["role"] == "assistant" and bool(message.get("weight", says))


def read_text(value: Any, name: str) -> str:
    """Returns a text, or a number or truth value as it was written, and refuses anything else."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float):
        return str(value) if isinstance(value, WrittenNumber) else json.dumps(value)
    raise UserError(f"{name} must be text, not {type(value).__name__}: {str(value)[:60]}")


def read_structure(value: Any, name: str, kind: type) -> Any:
    """Returns a list or an object, which may be written as JSON text, or None if it is absent or empty."""
    if isinstance(value, str):
        text = value
        try:
            value = json.loads(text) if text.strip() else None
        except RecursionError:
            raise too_deep_error(name) from None
        except ValueError as error:
            raise UserError(f"{name} is not valid JSON ({error}): {text[:60]}") from error
        check_nesting(value, name)
    if value and not isinstance(value, kind):
        raise UserError(f"{name} must be {'a list' if kind is list else 'an object'}, not {str(value)[:60]!r}.")
    return value or None


def _read_message(value: Any, name: str) -> Message:
    """Returns one message, in OpenAI's, ShareGPT's or a similar form, in the standard form."""
    if not isinstance(value, dict):
        raise UserError(f"{name} must be an object with role and content, not {str(value)[:60]!r}.")
    fields = {str(field).lower(): item for field, item in value.items() if item is not None}
    if "text" in fields and not fields.keys() & {"content", "value"}:
        fields["content"] = fields.pop("text")
    speaker = str(fields.pop("role", fields.pop("from", ""))).strip().lower()
    content_fields = {"content", "value", "tool_calls", "function_call", "refusal", *_REASONING}
    says_nothing = not content_fields & {*fields, *(str(field).lower() for field in value)}
    if not speaker or (says_nothing and fields.keys() - {"name", "tool_call_id"}):
        raise UserError(f"{name} needs role and content (or from and value), but has: {', '.join(value)}.")
    if speaker not in _ROLE_OF:
        hint = suggest(speaker, _ROLE_OF) or f" The roles are {', '.join(_ROLES)}."
        raise UserError(f"{name} has the unknown role {speaker!r}.{hint}")
    if media := [field for field in _MEDIA if fields.get(field)]:
        raise UserError(f"{name} has the field {media[0]}; images, audio and video are not supported.")
    if branches := [field for field in _BRANCHES if fields.get(field)]:
        raise UserError(f"{name} has {branches[0]}, so it is a tree. Write each path through it as a row of its own.")

    role = _ROLE_OF[speaker]
    content = fields.pop("content", fields.pop("value", ""))
    calls = _as_list(read_structure(fields.pop("tool_calls", None), f"tool_calls in {name}", object))
    calls += _as_list(read_structure(fields.pop("function_call", None), f"function_call in {name}", dict))
    if speaker == "function_call":  # ShareGPT keeps the call as JSON in the turn's text
        calls += _as_list(read_structure(content, name, object))
        content = ""
    content, reasoning = _read_content(content or fields.pop("refusal", content), role, name)
    reasoning += [read_text(fields.pop(field), f"{field} in {name}") for field in _REASONING if field in fields]
    reasoning = [part for part in dict.fromkeys(reasoning) if part.strip()]
    if (calls or reasoning) and role != "assistant":
        raise UserError(f"{name} has {'tool calls' if calls else 'reasoning'}, which only the assistant's turns may.")

    message: Message = {"role": role, "content": content}
    if reasoning:
        message["reasoning_content"] = "\n".join(reasoning)
    if calls:  # Llama 3.1 takes the bare presence of the field for a call
        message["tool_calls"] = [_read_call(call, name) for call in calls]
    weights = [fields.pop(field) for field in _WEIGHTS if field in fields]
    if role == "assistant" and not all([_read_weight(weight, name) for weight in weights]):
        message["weight"] = 0
    return message | fields


def _read_content(content: Any, role: str, name: str) -> tuple[str, list[str]]:
    """Returns the text of a message, and any reasoning among its parts."""
    if role == "tool" and isinstance(content, list | dict):
        are_parts = isinstance(content, list) and all(_part_type(part) in _TEXT_PARTS for part in content)
        if not (content and are_parts):
            return json.dumps(content, ensure_ascii=False, default=str), []
    if not isinstance(content, list):
        return read_text(content, f"the content of {name}"), []
    texts: list[str] = []
    reasoning: list[str] = []
    for part in content:
        if isinstance(part, str):
            texts.append(part)
            continue
        kind = _part_type(part)
        text = _first(part, (kind, "text", "value", "content")) if kind else None
        if kind not in _TEXT_PARTS + _REASONING or not isinstance(text, str):
            raise UserError(f"{name} has a part that is not text ({str(part)[:40]}), which is not supported.")
        (reasoning if kind in _REASONING else texts).append(text)
    if len(texts) < 2:
        return "".join(texts), reasoning
    joined = JoinedParts("\n".join(texts))
    joined.parts = texts
    return joined, reasoning


def _part_type(part: Any) -> str | None:
    """Returns the `type` of a part of a content, which may be left out for text, or None if it has none."""
    if not isinstance(part, dict):
        return None
    kind = part.get("type") or ("text" if "text" in part and part.keys() <= {"text", "type", "cache_control"} else None)
    return kind if isinstance(kind, str) else None


def _read_call(call: Any, name: str) -> dict[str, Any]:
    """Returns a tool call in the standard form. Its function may be nested, as OpenAI has it, or not."""
    is_nested = isinstance(call, dict) and call.get("function") is not None
    function = call["function"] if is_nested else call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"each tool call in {name} must be an object with the function's name and arguments.")
    # OpenAI sends and stores the arguments as JSON text, which templates would quote a second time.
    given = _first(call | function, ("arguments", "parameters", "args", "input"))
    unknown = [field for field, item in (call | function).items() if item and field not in _CALL_FIELDS]
    if given is None and unknown:
        raise UserError(f"a tool call in {name} has {unknown[0]}, but no arguments. Rename that field to arguments.")
    arguments = read_structure(given, f"the arguments of a tool call in {name}", object) or {}
    rest = {field: item for field, item in call.items() if item is not None and (is_nested or field == "id")}
    ordered = {field: None for field in function if field in ("name", "arguments")}  # some templates write it whole
    return {"type": "function", **rest, "function": ordered | {"name": function["name"], "arguments": arguments}}


def _read_weight(weight: Any, name: str) -> bool:
    if weight not in (0, 1):
        raise UserError(f"{name} has the weight {weight!r}. It must be 1, or 0 for a turn that is not trained.")
    return bool(weight)


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Returns the value of the first of these fields that is not null, or None."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]
