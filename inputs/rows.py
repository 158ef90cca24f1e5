"""Recognises the form of a row, and brings every form to one of three: text, a conversation, or prompt and answers."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ..errors import UserError, suggest
from .chat import Message, common_length
from .token_rows import ID_COLUMNS

Turns = str | list[Message]

# Each column, and the other names that are read as it when it is absent.
COLUMNS = {
    "text": (),
    "messages": ("conversations", "conversation"),
    "prompt": (),
    "completion": ("output", "response", "answer"),
    "instruction": ("question",),
    "input": ("context",),
    "chosen": (),
    "rejected": (),
    "system": (),
    "history": (),
    "tools": (),
    "chat_template_kwargs": (),
}
_CANONICAL = {alias: name for name, aliases in COLUMNS.items() for alias in (name, *aliases)}
_LEADING = {"text", "messages", "prompt", "instruction"}  # each can hold what the model is asked
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}


@dataclasses.dataclass(frozen=True)
class Row:
    """Strings are used as they are, and messages go through the chat template; one row never has both.

    Without answers, `prompt` is the whole text or conversation. A pair's answers are chosen, then rejected.
    """

    prompt: Turns
    answers: tuple[Any, ...] = ()  # of the prompt's type
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] | None = None


def check_columns(columns: Mapping[str, str], key: str = "data.columns") -> None:
    known = ID_COLUMNS if set(columns) <= set(ID_COLUMNS) else _CANONICAL
    for name in columns:
        if name not in known:
            hint = suggest(name, _CANONICAL) or f" It maps our names ({', '.join(COLUMNS)}) to the file's."
            raise UserError(f"{key}: unknown name {name!r}.{hint}")


def parse_row(values: Mapping[str, Any], paired: bool, templated: bool, columns: Mapping[str, str]) -> Row:
    """`paired` asks for two answers. `templated` turns a plain-string prompt and its answers into messages."""
    row, others = _select(values, columns)
    is_pair = "chosen" in row and "rejected" in row
    prompt = _prompt(row)
    if paired and not is_pair:
        raise _unrecognised("a preference objective needs the columns chosen and rejected", values, row, others)
    if not is_pair and "messages" in row and not ("prompt" in row and "completion" in row):
        prompt = _messages(row["messages"], "messages")
        unanswered = "completion" in row and prompt and prompt[-1]["role"] != "assistant"
        answers = [_turns(row, "completion")] if unanswered else []
    elif not paired and prompt is not None and "completion" in row and (row["completion"] != "" or not is_pair):
        answers = [_turns(row, "completion")]
    elif is_pair:
        templated &= prompt is not None  # the common beginning of two strings may stop in the middle of an answer
        prompt, answers = _pair(row, prompt, others)
        answers = answers if paired else answers[:1]
    elif "text" in row:
        return Row(_text(row["text"], "text"))
    else:
        forms = "text; messages; prompt and completion; instruction and output; or chosen and rejected"
        raise _unrecognised(f"a row needs {forms}", values, row, others)

    system = _text(row.get("system", ""), "system")
    history = _history(row)
    if not (templated or history) and all(isinstance(part, str) for part in (prompt, *answers)):
        # An instruction, unlike a prompt, is not written to run straight on into its answer.
        gap = "\n\n" if "prompt" not in row and _prompt(row) else ""
        return Row((f"{system}\n\n" if system else "") + f"{prompt}{gap}", tuple(answers))
    messages = history + _as_messages(prompt, "user")
    if not messages:
        raise UserError("the conversation has no messages before its answer.")
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    turns = tuple(_as_messages(answer or "", "assistant") for answer in answers)
    return Row(messages, turns, _structure(row, "tools", list), _structure(row, "chat_template_kwargs", dict))


def parse_prompt(values: Mapping[str, Any], templated: bool, columns: Mapping[str, str]) -> Row:
    """A row up to where its last answer would begin. It need not have one."""
    row, others = _select(values, columns)
    if "chosen" in row and "rejected" in row:
        return dataclasses.replace(parse_row(values, True, templated, columns), answers=())
    if "messages" in row and "prompt" not in row:
        messages = _messages(row["messages"], "messages")
        row["prompt"] = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    elif "text" in row and not row.keys() & {"prompt", "instruction", "completion"}:
        return Row(_text(row["text"], "text"))
    elif _prompt(row) is None:
        raise _unrecognised("a row needs a prompt, instruction, question, messages or text", values, row, others)
    row.pop("messages", None)
    return dataclasses.replace(parse_row(row | {"completion": ""}, False, templated, {}), answers=())


def _select(values: Mapping[str, Any], columns: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The values that are not null, under our names; and the names of the columns that we do not know."""
    found = {name.strip().lower(): value for name, value in values.items()}
    if len(found) < len(values):
        raise UserError(f"two of the columns {', '.join(values)} differ only in letter case or spaces.")
    row = {}
    for ours, theirs in columns.items():
        if theirs.strip().lower() not in found:
            hint = suggest(theirs, values) or f" It has: {', '.join(values)}."
            raise UserError(f"data.columns names the column {theirs!r}, which this row lacks.{hint}")
        row[_CANONICAL[ours]] = found[theirs.strip().lower()]
    for theirs in columns.values():
        found.pop(theirs.strip().lower(), None)
    if row.keys() & _LEADING:  # a mapped column must not lose to one that is merely present
        found = {name: value for name, value in found.items() if _CANONICAL.get(name) not in _LEADING}
    for alias, name in _CANONICAL.items():
        if _null(row.get(name)) and alias in found:
            row[name] = found[alias]
    others = [name for name in found if name not in _CANONICAL]
    return {name: value for name, value in row.items() if not _null(value)}, others


def _null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes a missing cell as NaN


def _unrecognised(need: str, values: Mapping[str, Any], row: Mapping[str, Any], others: list[str]) -> UserError:
    has = ", ".join(f"{name} (null)" if _null(value) else name for name, value in values.items())
    absent = [name for name in _CANONICAL if _CANONICAL[name] not in row]
    return UserError(f"{need}; this row has: {has}.{_hint(others, absent)}")


def _hint(unknown: list[str], wanted: list[str]) -> str:
    near = [f" Unknown column {name}.{hint}" for name in unknown if (hint := suggest(name, wanted))]
    return "".join(near[:2]) + " data.columns maps our names to others, as in prompt=NAME,completion=NAME."


def _prompt(row: Mapping[str, Any]) -> Turns | None:
    if "prompt" in row:
        return _turns(row, "prompt")
    parts = [_text(row[name], name) for name in ("instruction", "input") if name in row]
    if "instruction" not in row and not "".join(parts).strip():
        return None
    return "\n\n".join(part for part in parts if part.strip())


def _pair(row: Mapping[str, Any], prompt: Turns | None, others: list[str]) -> tuple[Turns, list[Turns]]:
    chosen, rejected = _turns(row, "chosen"), _turns(row, "rejected")
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen and rejected:
        if isinstance(prompt, list) and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]:
            return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]
        if not isinstance(prompt, list) and chosen[0]["role"] != "assistant":  # whole conversations
            shared = _common_beginning(chosen, rejected)
            if not shared:
                raise UserError("chosen and rejected are conversations that do not begin with the same prompt.")
            return chosen[:shared], [chosen[shared:], rejected[shared:]]
    if "messages" in row and not isinstance(prompt, list):
        messages = _messages(row["messages"], "messages")
        prompt = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    if prompt is not None:
        return prompt, [chosen, rejected]

    shared = _common_beginning(chosen, rejected) if type(chosen) is type(rejected) else 0
    if not shared:
        hint = _hint(others, ["prompt", "instruction"])
        raise UserError(f"the pair has no prompt column, and its answers have no common beginning.{hint}")
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _common_beginning(chosen: Any, rejected: Any) -> int:
    """Its length, such that neither answer is empty and a word keeps the space before it."""
    shared, shortest = common_length(chosen, rejected), min(len(chosen), len(rejected))
    return shared - 1 if shared and (shared == shortest or chosen[shared - 1] == " ") else shared


def _as_messages(turns: Turns, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def _turns(row: Mapping[str, Any], name: str) -> Turns:
    value = row[name]
    # A table holds messages as JSON in a cell.
    in_cell = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", value)
    if in_cell or isinstance(value, list | dict):
        return _messages([value] if isinstance(value, dict) else value, name)
    return _text(value, name)


def _text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise UserError(f"{name} must be text, not {type(value).__name__}: {str(value)[:60]}")


def _structure(row: Mapping[str, Any], name: str, kind: type) -> Any:
    """A list or an object, which may be written as JSON text; None if it is absent or empty."""
    value = row.get(name)
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except ValueError as error:
            raise UserError(f"{name} is not valid JSON ({error}): {value[:60]}") from error
    if value and not isinstance(value, kind):
        raise UserError(f"{name} must be {'a list' if kind is list else 'an object'}, not {str(value)[:60]!r}.")
    return value or None


def _history(row: Mapping[str, Any]) -> list[Message]:
    """Alpaca's earlier turns, as [question, answer] lists."""
    messages = []
    for turn in _structure(row, "history", list) or []:
        if not isinstance(turn, list) or len(turn) != 2:
            raise UserError(f"history must be a list of [question, answer] lists, but holds {str(turn)[:60]}.")
        for role, content in zip(("user", "assistant"), turn, strict=True):
            messages.append({"role": role, "content": _text(content, "history")})
    return messages


def _messages(value: Any, name: str) -> list[Message]:
    messages = _structure({name: value}, name, list) or []
    return [_message(message, f"message {number} of {name}") for number, message in enumerate(messages, 1)]


def _message(value: Any, name: str) -> Message:
    if not isinstance(value, dict):
        raise UserError(f"{name} must be an object with role and content, not {str(value)[:60]!r}.")
    fields = {field.lower(): item for field, item in value.items()}
    if not {"content", "value", "tool_calls"} & fields.keys() or not {"role", "from"} & fields.keys():
        raise UserError(f"{name} needs role and content (or from and value), but has: {', '.join(value)}.")
    fields = {field: item for field, item in fields.items() if item is not None}
    speaker = str(fields.pop("role", fields.pop("from", None))).strip().lower()
    if speaker not in _ROLE_OF:
        hint = suggest(speaker, _ROLE_OF) or f" The roles are {', '.join(_ROLES)}."
        raise UserError(f"{name} has the unknown role {speaker!r}.{hint}")
    role, content = _ROLE_OF[speaker], fields.pop("content", fields.pop("value", ""))
    if speaker == "function_call":  # ShareGPT keeps the call as JSON in the turn's text
        calls = _structure({name: content}, name, object)
        calls = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"], content = [{"type": "function", "function": call} for call in calls], ""
    if calls := _structure(fields, "tool_calls", list):
        if not all(isinstance(call, dict) and isinstance(call.get("function") or {}, dict) for call in calls):
            raise UserError(f"each tool call in {name} must be an object with the function's name and arguments.")
        fields["tool_calls"] = calls
    else:
        fields.pop("tool_calls", None)  # Llama 3.1 takes the bare presence of the field for a call
    return {"role": role, "content": _content(content, role, name), **fields}


def _content(content: Any, role: str, name: str) -> str:
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
        if role != "tool":
            raise UserError(f"{name} has a part that is not text; images and audio are not supported.")
    if role == "tool" and isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str)
    return _text(content, f"the content of {name}")
