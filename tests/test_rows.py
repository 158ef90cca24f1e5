import json

import pytest

from meshlm.errors import UserError
from meshlm.inputs.rows import Row, check_columns, parse_row

SYSTEM, ASK = {"role": "system", "content": "S"}, {"role": "user", "content": "Q"}
GOOD, BAD = {"role": "assistant", "content": "good"}, {"role": "assistant", "content": "bad"}
PAIR = {"chosen": "good", "rejected": "bad"}


def parse(values, paired=False, templated=True, **columns):
    return parse_row(values, paired, templated, columns)


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "Q", **PAIR},
        {" Prompt": "Q", "CHOSEN": "good", "Rejected ": "bad"},
        {"instruction": "Q", "input": "", "output": "other", **PAIR},
        {"system": "", "question": "Q", **PAIR},
        {"prompt": [ASK], **PAIR},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": json.dumps([ASK, GOOD]), "rejected": json.dumps([ASK, BAD])},
        {"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD], "score_chosen": 8},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": BAD,
        },
    ],
)
def test_every_form_of_a_pair_is_the_same_pair(values):
    assert parse(values, paired=True) == Row([ASK], ([GOOD], [BAD]))


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "Q", "completion": "good"},
        {"prompt": [ASK], "completion": [GOOD]},
        {"messages": [ASK], "response": "good"},
        {"instruction": "Q", "input": None, "output": "good", "text": "Alpaca's own rendering"},
        {"instruction": "Q", "input": float("nan"), "output": "good"},
        {"input": "Q", "output": "good"},
        {"prompt": "Q", **PAIR},
        {"prompt": "Q", "output": "", **PAIR},
        {"instruction": "Q", "output": "good", "chosen": "other", "rejected": "bad"},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
    ],
)
def test_sft_takes_a_rows_own_answer_or_else_the_chosen_one(values):
    assert parse(values) == Row([ASK], ([GOOD],))


def test_alpaca_columns_make_one_prompt():
    values = {"system": "S", "instruction": "Add.", "input": "2 + 2", "output": 4}
    asked, answered = {**ASK, "content": "Add.\n\n2 + 2"}, {**GOOD, "content": "4"}
    assert parse(values) == Row([SYSTEM, asked], ([answered],))
    assert parse(values, templated=False) == Row("S\n\nAdd.\n\n2 + 2\n\n", ("4",))
    assert parse({**values, "history": [["Q", "good"]]}).prompt == [SYSTEM, ASK, GOOD, asked]


def test_the_common_beginning_of_two_strings_is_never_templated():
    row = parse({"chosen": "The sky is blue.", "rejected": "The sky is green."}, paired=True)
    assert row == Row("The sky is", (" blue.", " green."))


def test_equal_conversations_keep_their_answer():
    assert parse({"chosen": [ASK, GOOD], "rejected": [ASK, GOOD]}, paired=True) == Row([ASK], ([GOOD], [GOOD]))


def test_role_aliases_null_content_and_parts_are_read():
    call = {"name": "f", "arguments": {"x": 1}}
    turns = [
        {"from": "Human", "value": [{"type": "text", "text": "Q"}, {"type": "text", "text": "Q"}]},
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": {"y": 2}},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "model", "content": "good", "tool_calls": [], "name": None},
    ]
    row = parse({"conversations": turns, "prompt": "QQ", "tools": '[{"name": "f"}]'})
    assert row.prompt == [
        {"role": "user", "content": "QQ"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": '{"y": 2}'},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        GOOD,
    ]
    assert row.tools == [{"name": "f"}]


def test_mapped_columns_win_over_those_merely_present():
    values = {"Ask": "Q", "best": "good", "prompt": "other", "completion": "other", "messages": [ASK, BAD]}
    assert parse(values, instruction="ask", output="best") == Row([ASK], ([GOOD],))
    assert parse({"prompt": "Q", **PAIR}, True, chosen="rejected", rejected="chosen") == Row([ASK], ([BAD], [GOOD]))


def test_a_wrong_column_mapping_suggests_the_nearest():
    with pytest.raises(UserError, match="Did you mean prompt"):
        check_columns({"promt": "query"})
    with pytest.raises(UserError, match="Did you mean query"):
        parse({"query": "Q", "completion": "good"}, prompt="qeury")


@pytest.mark.parametrize(
    ("values", "paired", "message"),
    [
        ({"prompt": "Q", "completion": "good"}, True, "needs the columns chosen and rejected"),
        ({"prompt": "Q", "chosen": "good", "rejected": None}, True, r"rejected \(null\)"),
        ({"prompt": "Q", "chosen": "good", "rejcted": "bad"}, True, "Did you mean rejected"),
        ({"promt": "Q", **PAIR}, True, "no prompt column.*Did you mean prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [SYSTEM, BAD]}, True, "same prompt"),
        ({"mesages": [ASK, GOOD]}, False, "Did you mean messages"),
        ({"messages": [ASK, {"role": "asistant", "content": ""}]}, False, "message 2 .*Did you mean assistant"),
        ({"messages": [{"role": "user", "text": "Q"}]}, False, "needs role and content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, False, "not text"),
        ({"messages": str([ASK, GOOD])}, False, "not valid JSON"),
        ({"prompt": str([ASK]), "completion": "good"}, False, "not valid JSON"),
        ({"text": ["a"]}, False, "must be text"),
        ({"text": "a", "Text": "b"}, False, "letter case"),
    ],
)
def test_a_bad_row_says_why(values, paired, message):
    with pytest.raises(UserError, match=message):
        parse(values, paired)
