"""Finds the tool calls in an answer: `<tool_call>{…}</tool_call>` (Hermes, Qwen), or nothing but JSON (Llama 3)."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

_OPEN = "<tool_call>"
_BEFORE = re.compile(rf"\s*{_OPEN}\s*")
_AFTER = re.compile(r"\s*(</tool_call>\s*|\Z)")  # some models end their turn without the closing tag
_BETWEEN = re.compile(r"[\s;]*")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolCallParser:
    """Passes text on until a call may have begun, and holds the rest until the end: only then is it known to be one.

    The result does not depend on how the answer is cut into pieces. What is not a valid call of one of `names`
    stays text.
    """

    def __init__(self, names: Collection[str]):
        self._names = names
        self._held = ""
        self._spoke = False

    def push(self, text: str) -> str:
        """The text that is now certain to be no part of a call."""
        held = self._held = self._held + text
        if not self._spoke and held.lstrip().startswith("{"):
            return ""
        end = held.find(_OPEN)
        if end < 0:
            end = len(held) - max(size for size in range(len(_OPEN)) if held.endswith(_OPEN[:size]))
        free = held[:end].rstrip()  # white space before a call is dropped
        self._held, self._spoke = held[len(free) :], self._spoke or bool(free)
        return free

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls."""
        held = self._held
        if not self._spoke and (calls := self._bare(held.strip())):
            return "", calls
        text, calls, at = "", [], 0
        for opening in _BEFORE.finditer(held):
            if opening.end() <= at:  # the tag is within a call's arguments
                continue
            call, end = self._read(held, opening.end())
            if call and (closing := _AFTER.match(held, end)):
                text += held[at : opening.start()]
                calls.append(call)
                at = closing.end()
        return text + held[at:], calls

    def _bare(self, text: str) -> list[ToolCall]:
        calls, at = [], 0
        while at < len(text):
            call, at = self._read(text, at)
            if not call or not (gap := _BETWEEN.match(text, at)):
                return []
            calls.append(call)
            at = gap.end()
        return calls

    def _read(self, text: str, at: int) -> tuple[ToolCall | None, int]:
        """The call whose JSON begins at `at`, and where it ends."""
        try:
            value, end = json.JSONDecoder().raw_decode(text, at)
            name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            is_call = value.keys() <= {"name", "arguments", "parameters", "type", "id"}
            if is_call and name in self._names and isinstance(arguments, dict):
                return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)), end
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        return None, at
