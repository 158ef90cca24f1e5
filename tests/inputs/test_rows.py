import json

import pytest

from meshlm.errors import UserError
from meshlm.inputs.columns import check_columns
from meshlm.inputs.readers.records import ConflictingValues, WrittenNumber
from meshlm.inputs.rows import ParsedRow, parse_prompt, parse_row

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
        {"input": {"messages": [ASK], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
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
    assert parse(values, paired=True) == ParsedRow([ASK], ([GOOD], [BAD]))


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "Q", "completion": "good"},
        {"prompt": [ASK], "completion": [GOOD]},
        {"messages": [ASK], "response": "good"},
        {"instruction": "Q", "input": None, "output": "good", "text": "Below is a task. Q ### Response: good"},
        {"instruction": "Q", "input": float("nan"), "output": "good"},
        {"input": "Q", "output": "good"},
        {"prompt": "Q", **PAIR},
        {"prompt": "Q", "output": "", **PAIR},
        {"instruction": "Q", "output": "good", "chosen": "other", "rejected": "bad"},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
    ],
)
def test_sft_takes_a_rows_own_answer_or_else_the_chosen_one(values):
    assert parse(values) == ParsedRow([ASK], ([GOOD],))


def test_alpaca_columns_make_one_prompt():
    values = {"system": "S", "instruction": "Add.", "input": "2 + 2", "output": 4}
    asked, answered = {**ASK, "content": "Add.\n\n2 + 2"}, {**GOOD, "content": "4"}
    assert parse(values) == ParsedRow([SYSTEM, asked], ([answered],))
    assert parse(values, templated=False) == ParsedRow("S\n\nAdd.\n\n2 + 2\n\n", ("4",))
    assert parse({**values, "history": [["Q", "good"]]}).prompt == [SYSTEM, ASK, GOOD, asked]


def test_the_common_beginning_of_two_strings_is_never_templated():
    row = parse({"chosen": "The sky is blue.", "rejected": "The sky is green."}, paired=True)
    assert row == ParsedRow("The sky is", (" blue.", " green."))


def test_equal_conversations_keep_their_answer():
    assert parse({"chosen": [ASK, GOOD], "rejected": [ASK, GOOD]}, paired=True) == ParsedRow([ASK], ([GOOD], [GOOD]))


def test_role_aliases_null_content_and_parts_are_read():
    call = {"name": "f", "arguments": {"x": 1}}
    turns = [
        {"from": "Human", "value": [{"type": "text", "text": "Q"}, {"type": "text", "text": "Q"}]},
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": {"y": 2}},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "model", "content": "good", "tool_calls": [], "name": None},
    ]
    row = parse({"conversations": turns, "prompt": "Q Q", "tools": '[{"name": "f"}]'})
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    assert row.prompt == [
        {"role": "user", "content": "Q\nQ"},
        called,
        {"role": "tool", "content": '{"y": 2}'},
        called,
        GOOD,
    ]
    assert row.tools == [{"name": "f"}]


def test_openais_older_functions_and_other_kinds_of_part_are_read():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "value": "good"}]
    turns = [
        {"role": "user", "content": [{"type": "input_text", "text": "Q"}]},
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": 1}'}, "weight": 0},
        {"role": "function", "name": "f", "content": "2"},
        {"role": "assistant", "content": parts, "weight": 1},
    ]
    row = parse({"messages": turns, "functions": [{"name": "f"}], "parallel_tool_calls": False})
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    assert row.prompt[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [call], "weight": 0},
        {"role": "tool", "content": "2", "name": "f"},
        GOOD | {"reasoning_content": "Hm."},
    ]
    assert row.tools == [{"type": "function", "function": {"name": "f"}}]


def test_hh_rlhfs_transcripts_are_turns_on_a_chat_model_and_text_on_another():
    opening = "\n\nHuman: Q\n\nAssistant: good\n\nHuman: Q\n\nAssistant:"
    values = {"chosen": f"{opening} good", "rejected": f"{opening} bad"}
    assert parse(values, paired=True) == ParsedRow([ASK, GOOD, ASK], ([GOOD], [BAD]))
    assert parse({"prompt": opening, **PAIR}, paired=True) == ParsedRow([ASK, GOOD, ASK], ([GOOD], [BAD]))
    assert parse(values, paired=True, templated=False) == ParsedRow(opening, (" good", " bad"))


@pytest.mark.parametrize(
    ("values", "left_out"),
    [
        (
            {"prompt": "Q", "prompt_id": "ab", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
            ("prompt", "prompt_id", "messages"),
        ),
        ({"prompt": "q", "prompt_id": "ab", "messages": [ASK, GOOD]}, ("prompt", "prompt_id")),
        (
            {"instruction": "Q", "context": "", "response": "good", "category": "open question and answer"},
            ("category",),
        ),
        ({"id": "niv.1", "system_prompt": "", "question": "Q", "response": "good"}, ("id",)),
        ({"conversations": [ASK, GOOD], "source": "a b c", "meta": {"by": "a long remark"}}, ("source", "meta")),
        ({"prompt": "Q", "completion": "good", "label": True, "images": [], "votes": 3}, ("label", "images", "votes")),
    ],
    ids=["UltraFeedback", "UltraChat", "Dolly", "OpenOrca", "ShareGPT", "others"],
)
def test_bookkeeping_and_copies_are_left_out_and_listed(values, left_out):
    row = parse(values)
    assert [*row.prompt, *(row.answers[0] if row.answers else [])] == [ASK, GOOD] and row.left_out == left_out


@pytest.mark.parametrize(
    ("values", "column"),
    [
        ({"prompt": "Q", "context": "Oslo", "response": "good"}, "context"),
        ({"instruction": "Answer.", "question": "Why?", "answer": "good"}, "question"),
        ({"text": "Q", "response": "good"}, "response"),
        (
            {"prompt": "Fix it.", "context": "She go to the market now.", "response": "She go to the market now"},
            "context",
        ),
        ({"text": "i has a apple and a pear for lunch", "response": "I have a apple and a pear for lunch"}, "response"),
        ({"question": "Capital?", "A": "Oslo", "option_b": "Rome", "answer": "A"}, "a,option_b"),
        ({"instruction": "Translate.", "source": "It was cold.", "output": "good"}, "source"),
        ({"prompt": "Q", "completion": "good", "patient_info": "has a cold"}, "patient_info"),
        ({"prompt": "Q", "completion": "good", "kto_tag": False}, "kto_tag"),
        ({"instruction": "Shorten.", "text": "A good long story.", "output": "good"}, "text"),
        ({"prompt": "Q", "output": "good", "response": "bad"}, "response"),
        ({"messages": [SYSTEM, ASK, GOOD], "system": "Other"}, "system"),
        ({"messages": [ASK, GOOD], "prompt": "You are a pirate."}, "prompt"),
        ({"prompt": "Q", "completion": "good", "background": "It was cold."}, "background"),
        ({"prompt": "Q", "completion": "good", "背景": "那天的天气非常寒冷"}, "背景"),
        ({"prompt": "Q", "completion": "good", "choices": ["a", "b"]}, "choices"),
        ({"prompt": "Q", "completion": "good", "source": "A whole article. " * 20}, "source"),
        ({"prompt": "Q", "completion": "good", "images": ["a.png"]}, "images"),
        ({"prompt": "Q", "completion": "good", "label": False}, "label"),
        ({"messages": [ASK, GOOD], "label": "FALSE"}, "label"),
        ({"text": "Q", "role": "prompter", "replies": [{"text": "good", "replies": []}]}, "replies"),
    ],
)
def test_a_column_with_content_is_never_left_out_unasked(values, column):
    with pytest.raises(UserError, match=f"data.ignore_columns={column}"):
        parse(values)
    assert set(ignored := column.split(",")) <= set(parse_row(values, False, True, {}, ignored).left_out)


def test_a_prompt_for_rollouts_keeps_its_context_and_leaves_other_columns_to_the_rewards():
    values = {"system_prompt": "S", "question": "Q", "answer": "It is four.", "solution": "Add them up."}
    assert parse_prompt(values, True, {}) == ParsedRow([SYSTEM, ASK])
    for column in ("context", "choices"):
        with pytest.raises(UserError, match=column):
            parse_prompt({"prompt": "Q", column: "It was cold."}, True, {})


def test_quirks_of_public_sets_stop_no_run():
    assert parse({"id": "a", "conversations": []}).reason_to_drop == "the conversation is empty"
    assert parse({"conversations": [ASK, {"from": "bing", "value": "good", "text": None}]}).prompt == [ASK, GOOD]
    assert parse({"text": "a", "top_langs": '{"a": 1, "b": 2}', "country": "United Arab Emirates"}) == ParsedRow("a")
    assert parse({"prompt": "Q", "output": (route := '[{"from": "NYC", "to": "LA"}]')}, templated=False).answers == (
        route,
    )
    assert parse({"problem": "Q", "solution": "Good!", "answer": "good", "messages": [ASK, GOOD]}).prompt == [ASK, GOOD]


def test_tools_and_calls_are_objects_however_they_are_stored():
    turns = [
        ASK,
        {"role": "assistant", "content": None, "name": "bot", "tool_calls": [{"name": "f", "input": {"x": 1}}]},
    ]
    row = parse(
        {"messages": [*turns, {"role": "tool", "tool_call_id": "a", "content": None}], "tools": ['{"name": "f"}']}
    )
    assert row.tools == [{"name": "f"}] and row.prompt[1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    with pytest.raises(UserError, match="has inputs, but no arguments"):
        parse({"messages": [ASK, GOOD | {"tool_calls": [{"name": "f", "inputs": {"x": 1}}]}]})


def test_nested_fields_can_be_named():
    values = {"question": "Q", "answers": [{"Text": "good"}, {"text": "bad"}], "a.b": "bad"}
    assert parse(values, completion="answers.0.text") == ParsedRow([ASK], ([GOOD],))
    assert parse(values, True, chosen="answers.0.text", rejected="a.b") == ParsedRow([ASK], ([GOOD], [BAD]))
    assert parse(values | {"answers": []}, completion="answers.0.text").reason_to_drop == "an answer is blank"
    values = {"qa": {"question": "Q", "answer": "good", "id": 1}}
    assert parse(values, prompt="qa.question", completion="qa.answer") == ParsedRow([ASK], ([GOOD],))
    with pytest.raises(UserError, match=r"ignore_columns=qa\.context"):
        parse({"qa": values["qa"] | {"context": "Cold"}}, prompt="qa.question", completion="qa.answer")
    values = {"question": "Q", "answers": [{"text": "good"}]}
    with pytest.raises(UserError, match="has no 'txt'"):
        parse(values, completion="answers.0.txt")


@pytest.mark.parametrize(
    ("values", "paired", "reason"),
    [
        ({"prompt": "Q", "completion": " "}, False, "an answer is blank"),
        ({"prompt": "Q", "completion": float("nan")}, False, "an answer is blank"),
        ({"prompt": "Q", "chosen": "good", "rejected": None}, True, "an answer is blank"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK, GOOD | {"content": ""}]}, True, "an answer is blank"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK, GOOD]}, True, "the two answers are equal"),
        ({"prompt": "Q", "chosen": "good", "rejected": "good"}, False, None),
        ({"prompt": "Q", "completion": 0}, False, None),
    ],
)
def test_a_row_that_teaches_nothing_says_why(values, paired, reason):
    assert parse(values, paired).reason_to_drop == reason


def test_a_number_stays_as_written_and_a_repeated_column_matters_only_where_it_is_used():
    values = {"prompt": "Q", "completion": WrittenNumber("19.90"), "id": ConflictingValues((1, 2)), "ID": 3}
    assert parse(values, templated=False) == ParsedRow("Q", ("19.90",))
    with pytest.raises(UserError, match="several columns are named prompt"):
        parse(values | {"prompt": ConflictingValues(("Q", "R"))})


def test_mapped_columns_win_over_those_merely_present():
    values = {"Ask": "Q", "best": "good", "prompt": "Q", "completion": "other"}
    assert parse(values, instruction="ask", output="best") == ParsedRow([ASK], ([GOOD],))
    assert parse({"prompt": "Q", **PAIR}, True, chosen="rejected", rejected="chosen") == ParsedRow(
        [ASK], ([BAD], [GOOD])
    )


def test_a_wrong_column_mapping_suggests_the_nearest():
    with pytest.raises(UserError, match="Did you mean prompt"):
        check_columns({"promt": "query"})
    with pytest.raises(UserError, match="Did you mean query"):
        parse({"query": "Q", "completion": "good"}, prompt="qeury")


@pytest.mark.parametrize(
    ("values", "paired", "message"),
    [
        ({"prompt": "Q", "completion": "good"}, True, "needs the columns chosen and rejected"),
        ({"prompt": None, "completion": "good"}, False, r"prompt \(null\)"),
        ({"prompt": "Q", "chosen": "good", "rejcted": "bad"}, True, "Did you mean rejected"),
        ({"promt": "Q", **PAIR}, True, "no prompt column.*Did you mean prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [SYSTEM, BAD]}, True, "same prompt"),
        ({"mesages": [ASK, GOOD]}, False, "Did you mean messages"),
        ({"messages": [ASK, {"role": "asistant", "content": ""}]}, False, "message 2 .*Did you mean assistant"),
        ({"messages": [{"role": "user", "body": "Q"}]}, False, "needs role and content"),
        ({"messages": [ASK | {"replies": [GOOD]}]}, False, "is a tree"),
        ({"messages": [ASK, GOOD | {"weight": 0.5}]}, False, "weight 0.5"),
        ({"messages": "[" * 5000 + "]" * 5000}, False, "nested"),
        ({"messages": [GOOD | {"tool_calls": [{"name": "f", "arguments": "[" * 5000 + "]" * 5000}]}]}, False, "nested"),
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
