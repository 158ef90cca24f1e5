"""Finds the tool calls in an answer: `<tool_call>{…}</tool_call>` (Hermes, Qwen), or nothing but JSON (Llama 3)."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

_OPEN_TAG = "<tool_call>"
_CALL_START = re.compile(rf"\s*{_OPEN_TAG}\s*")
_CALL_END = re.compile(r"\s*(</tool_call>\s*|\Z)")  # some models end their turn without the closing tag
_SEPARATOR = re.compile(r"[\s;]*")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolCallParser:
    """Passes text on until a call may have begun, and withholds the rest until the answer has ended.

    Only then is it known whether the rest is a call. The result does not depend on how the answer is cut into pieces.
    What is not a valid call of one of `names` stays text.
    """

    def __init__(self, names: Collection[str]):
        self._names = names
        self._withheld = ""
        self._has_sent_text = False

    def push(self, text: str) -> str:
        """Takes the next piece of the answer, and returns the text that is now certain to be no part of a call."""
        self._withheld += text
        withheld = self._withheld
        if not self._has_sent_text and withheld.lstrip().startswith("{"):
            return ""
        end = withheld.find(_OPEN_TAG)
        if end < 0:  # the text may still end with the beginning of the tag
            end = len(withheld) - max(size for size in range(len(_OPEN_TAG)) if withheld.endswith(_OPEN_TAG[:size]))
        plain_text = withheld[:end].rstrip()  # white space before a call is dropped
        self._withheld = withheld[len(plain_text) :]
        self._has_sent_text = self._has_sent_text or bool(plain_text)
        return plain_text

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Returns the rest of the text, and the calls."""
        withheld = self._withheld
        if not self._has_sent_text and (calls := self._read_bare_calls(withheld.strip())):
            return "", calls
        text = ""
        calls = []
        position = 0
        for opening in _CALL_START.finditer(withheld):
            if opening.end() <= position:  # the tag is within a call's arguments
                continue
            call, end = self._read_call(withheld, opening.end())
            if call and (closing := _CALL_END.match(withheld, end)):
                text += withheld[position : opening.start()]
                calls.append(call)
                position = closing.end()
        return text + withheld[position:], calls

    def _read_bare_calls(self, text: str) -> list[ToolCall]:
        """Returns the calls of a text that is nothing but calls without tags, and otherwise an empty list."""
        calls = []
        position = 0
        while position < len(text):
            call, position = self._read_call(text, position)
            separator = _SEPARATOR.match(text, position)
            if not call or not separator:
                return []
            calls.append(call)
            position = separator.end()
        return calls

    def _read_call(self, text: str, start: int) -> tuple[ToolCall | None, int]:
        """Returns the call whose JSON begins at `start`, or None if there is none, and where it ends."""
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            name = value["name"]
            arguments = value.get("arguments", value.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            is_call = value.keys() <= {"name", "arguments", "parameters", "type", "id"}
            if is_call and name in self._names and isinstance(arguments, dict):
                return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)), end
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        return None, start
