import json
import random

import pytest

from meshlm.serving.tool_calls import ToolCallParser

OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {})
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
LLAMA = CALL.replace("arguments", "parameters")


def parse(pieces):
    parser = ToolCallParser({"weather", "time"})
    text = "".join(parser.push(piece) for piece in pieces)
    rest, calls = parser.finish()
    return text + rest, [(call.name, json.loads(call.arguments)) for call in calls]


def cuts(text):
    yield [text]
    yield list(text)
    rng = random.Random(0)
    for _ in range(30):
        ends = sorted(rng.choices(range(len(text) + 1), k=4))
        yield [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", [OSLO]),
        (f"Let me see.\n<tool_call>{CALL}</tool_call>\n", "Let me see.", [OSLO]),
        (f'<tool_call>{CALL}</tool_call>\n<tool_call>{{"name": "time"}}</tool_call> Done', "Done", [OSLO, TIME]),
        (f"<tool_call>{CALL}", "", [OSLO]),
        (f"<tool_call>no</tool_call><tool_call>{CALL}</tool_call>", "<tool_call>no</tool_call>", [OSLO]),
        (
            '<tool_call>{"name": "time", "arguments": {"é": "</tool_call><tool_call>"}}</tool_call>',
            "",
            [("time", {"é": "</tool_call><tool_call>"})],
        ),
        ('<tool_call>{"name": "time", "arguments": "{}"}</tool_call>', "", [TIME]),
        (f" {LLAMA}\n", "", [OSLO]),
        (f'{LLAMA}; {{"type": "function", "name": "time", "parameters": {{}}}}', "", [OSLO, TIME]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(answer, text, calls):
    for pieces in cuts(answer):
        assert parse(pieces) == (text, calls)


@pytest.mark.parametrize(
    "answer",
    [
        "",
        " a < b, and <tool_cal \n",
        f"<tool_call>{CALL[:-5]}",
        f"For example: {LLAMA}",
        f"{LLAMA} is how to ask.",
        '{"name": "Ada"}',
        '{"name": "time", "born": 1815}',
        '{"name": ["time"]}',
        '{"name": "time", "arguments": [1]}',
        '{"name": "time", "arguments": {"x": NaN}}',
        "<tool_call>[1]</tool_call>",
        pytest.param("<tool_call>" + "[" * 3000, id="deep"),
    ],
)
def test_anything_else_stays_text(answer):
    for pieces in cuts(answer):
        assert parse(pieces) == (answer, [])


def test_text_is_not_held_longer_than_needed():
    parser = ToolCallParser({"time"})
    assert [parser.push(piece) for piece in ["One", " <to", "p> {", " <tool_call>"]] == ["One", "", " <top> {", ""]
