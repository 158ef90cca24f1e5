import json
import random
import re
import subprocess
import sys
import types
from pathlib import Path

import datasets
import numpy as np
import pytest
import trl
from tiny import load_corpus
from tiny_tokenizer import CHATML, write_tokenizer
from transformers import AutoTokenizer

from meshlm.errors import UserError
from meshlm.inputs.corpus import describe_corpus
from meshlm.inputs.encoding import EncodeOptions
from meshlm.inputs.streams import hash_examples
from meshlm.inputs.tokenizer.tokenizer import Tokenizer
from meshlm.weights.hub import locate
from meshlm.weights.tokenizer_files import find_tokenizer

MAX_LENGTH = 48


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def real_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def random_triples():
    """Overlong texts, tokens that merge across the boundary, and answers that begin with white space."""
    rng = random.Random(0)
    pieces = ["The", " sky", " is", " bl", "ue", " ", "\n", "\n\n", "1", "é", "空"]

    def text():
        return "".join(rng.choices(pieces, k=rng.choice([0, 1, 3, 8, 20, 60])))

    triples = [("The sky is bl", "ue", "ack"), *(("What" + text(), text(), text()) for _ in range(90))]
    return [(prompt, one, other) for prompt, one, other in triples if one.strip() and other.strip() and one != other]


@pytest.fixture
def load(tmp_path):
    def load(rows, template=CHATML, add_bos=False, paired=False, max_length=4096, folder=None, **options):
        tokenizer = Tokenizer.load(folder or write_tokenizer(tmp_path, template, add_bos))
        file = tmp_path / ("rows.txt" if isinstance(rows, str) else "rows.jsonl")
        file.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        return load_corpus(str(file), tokenizer, EncodeOptions(paired, max_length, **options)), tokenizer

    return load


def labels(corpus):
    """For each sequence, its ids and which tokens after the first are trained."""
    sequences = [sequence for example in corpus.examples for sequence in example]
    assert all(each.tokens.dtype == np.int32 and not each.trained[0] for each in sequences)
    return [(each.tokens.tolist(), each.trained[1:].tolist()) for each in sequences]


def trained_text(corpus, tokenizer):
    (sequence,) = corpus.examples[0]
    edges = np.flatnonzero(np.diff(sequence.trained, append=False)) + 1
    return [tokenizer.decode(sequence.tokens[start:end]) for start, end in edges.reshape(-1, 2)]


def prepared(trainer, config, rows, folder, *arguments, **fields):
    """Runs a TRL trainer's own data preparation, without the model that its constructor wants."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    self = types.SimpleNamespace(_tokenizer=tokenizer, **fields)
    return trainer._prepare_dataset(self, datasets.Dataset.from_list(rows), tokenizer, config, *arguments, "train")


def trl_sft(rows, folder, max_length=MAX_LENGTH, completion_only=True, assistant_only=False, template=None):
    config = trl.SFTConfig(use_cpu=True, bf16=False, max_length=max_length, assistant_only_loss=assistant_only)
    fields = {"chat_template": template, "completion_only_loss": completion_only}
    data = prepared(trl.SFTTrainer, config, rows, folder, False, None, **fields)
    return [(row["input_ids"], [label != -100 for label in row["labels"][1:]]) for row in data]


def trl_dpo(rows, folder, max_length=MAX_LENGTH):
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    collate, sequences = DataCollatorForPreference(pad_token_id=0, max_length=max_length), []
    for row in prepared(trl.DPOTrainer, trl.DPOConfig(use_cpu=True, bf16=False, max_length=max_length), rows, folder):
        batch = collate([row])
        for ids, real, mask in zip(batch["input_ids"], batch["attention_mask"], batch["completion_mask"], strict=True):
            sequences.append((ids[real == 1].tolist(), (mask[real == 1] == 1)[1:].tolist()))
    return sequences


def as_messages(row):
    return {name: [user(text) if name == "prompt" else assistant(text)] for name, text in row.items()}


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("templated", [False, True])
def test_sft_tokens_equal_trls(load, tmp_path, add_bos, templated):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer, _ in random_triples()]
    theirs = [as_messages(row) for row in rows] if templated else rows
    template = "{{ bos_token }}" * add_bos + CHATML
    for train_on in ("assistant", "all"):
        corpus, _ = load(rows, template, add_bos, max_length=MAX_LENGTH, chat_template=templated, train_on=train_on)
        assert labels(corpus) == trl_sft(theirs, tmp_path, completion_only=train_on == "assistant")
        assert corpus.cut and bool(corpus.dropped) == (train_on == "assistant")
        assert all(ids.count(0) == add_bos for ids, _ in labels(corpus))


@pytest.mark.parametrize("form", ["strings", "templated", "conversations", "common beginning"])
def test_dpo_tokens_equal_trls(load, tmp_path, form):
    rows = theirs = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in random_triples()]
    if form in ("templated", "conversations"):
        theirs = [as_messages(row) for row in rows]
    if form in ("conversations", "common beginning"):
        rows = theirs = [{name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in theirs]
    corpus, _ = load(rows, add_bos=True, paired=True, max_length=MAX_LENGTH, chat_template=form != "strings")
    assert labels(corpus) == trl_dpo(theirs, tmp_path)
    assert corpus.cut and corpus.dropped


def test_text_rows_equal_trls(load, tmp_path):
    rows = [{"text": prompt + answer} for prompt, answer, _ in random_triples()]
    assert labels(load(rows, add_bos=True, max_length=MAX_LENGTH)[0]) == trl_sft(rows, tmp_path)


def test_a_base_model_without_a_template_trains_its_eos_though_it_is_the_pad(load):
    corpus, tokenizer = load([{"prompt": "The sky is bl", "completion": "ue"}], template=None)
    assert tokenizer.pad_id == tokenizer.eos_id
    assert trained_text(corpus, tokenizer) == [" blue<|im_end|>"]


def test_a_one_turn_conversation_equals_its_prompt_and_completion(load):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer, _ in random_triples()]
    chats = [{"messages": [user(row["prompt"]), assistant(row["completion"])]} for row in rows]
    for template in (CHATML, real_template("llama3_1"), real_template("qwen3")):
        assert labels(load(chats, template)[0]) == labels(load(rows, template)[0])


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5"])
def test_a_stock_template_gives_the_masks_of_trls_tagged_one(load, tmp_path, name):
    rows = [{"messages": [user(a), assistant(f"A{b}."), user(c), assistant(f"B{a}.")]} for a, b, c in random_triples()]
    corpus, _ = load(rows, real_template(name))
    tagged = real_template(f"{name}_training")
    assert labels(corpus) == trl_sft(rows, tmp_path, 4096, assistant_only=True, template=tagged)


def test_generation_tags_decide_whether_the_space_after_a_turn_is_trained(load, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role + '<|im_start|>' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}{% endif %}\n\n{% endfor %}"
        "{{ 'assistant<|im_start|>' if add_generation_prompt }}"
    )
    rows = [{"messages": [user(a), assistant(f"A{b}"), user(c), assistant(a)]} for a, b, c in random_triples()]
    assert labels(load(rows, template)[0]) == trl_sft(rows, tmp_path, 4096, assistant_only=True)


def test_a_rows_template_variables_reach_the_template(load):
    row = {"messages": [user("Q"), assistant("A")], "chat_template_kwargs": {"enable_thinking": False}}
    assert trained_text(*load([row], real_template("qwen3")))[0].strip() == "A<|im_end|>"  # no <think> block


def test_an_opening_greeting_is_trained_and_an_empty_turn_and_a_closing_question_are_not(load):
    row = {"messages": [assistant("Hi"), user("Q"), assistant(""), user("Q")]}
    assert trained_text(*load([row])) == ["Hi<|im_end|>\n"]


def test_a_template_that_hides_its_turns_is_a_clear_error(load):
    row = {"messages": [user("Q"), assistant("A"), user("R"), assistant("B")]}
    with pytest.raises(UserError, match=r"line 1: cannot tell where"):
        load([row], "{{ messages[-1].content }}")


def test_rows_cut_and_dropped_are_counted_and_shown(load):
    long = " sky" * 99
    rows = [{"prompt": "What", "chosen": "The", "rejected": long}, {"prompt": long, "chosen": "a", "rejected": "b"}]
    corpus, tokenizer = load(rows, paired=True, max_length=30)
    assert (corpus.rows, corpus.cut, list(corpus.dropped.values())) == (2, 1, [1])
    shown = describe_corpus(corpus, tokenizer)
    assert "2 read, 1 kept, 1 cut, 1 dropped (1 because the prompt alone fills data.max_length=30)" in shown
    assert re.findall("assistant\n⟦(.*?)⟧", shown, re.DOTALL)[0] == "The<|im_end|>\n"
    with pytest.raises(UserError, match=r"no example remains.*data\.max_length=30"):
        load(rows[1:], paired=True, max_length=30)
    with pytest.raises(UserError, match="no assistant turn"):
        load([{"messages": [user("Q")]}])


def test_rows_that_teach_nothing_and_columns_that_are_left_out_are_shown(load):
    rows = [{"prompt": "What", "chosen": "The", "rejected": other, "id": 1} for other in ("sky", "The", "", " is" * 99)]
    shown = describe_corpus(*load(rows, paired=True, max_length=40, scored=True))
    assert (
        "4 read, 1 kept, 0 cut, 3 dropped (1 because the two answers are equal; 1 because an answer is blank; 1 because"
        " it is longer than data.max_length=40). Columns left out: id"
    ) in shown
    for scored in (False, True):  # a run that version 0.1 began resumes with the examples that it had then
        corpus, _ = load(rows, paired=True, max_length=40, scored=scored, keeps_rows=True)
        assert hash_examples(corpus.examples) == "9fa55d7b5cbb7d5d"


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_text_file_trains_every_token_once(load, add_bos):
    text = "".join(map("".join, random_triples()))
    corpus, tokenizer = load(text, add_bos=add_bos, max_length=MAX_LENGTH)
    windows, expected = [ids for ids, _ in labels(corpus)], tokenizer.encode(text + "<|im_end|>")
    assert [token for (each,) in corpus.examples for token in each.tokens[each.trained]] == expected[1:]
    assert [ids[0] for ids in windows[1:]] == [0 if add_bos else ids[-1] for ids in windows[:-1]]
    assert {len(ids) for ids in windows[:-1]} == {MAX_LENGTH} and not corpus.cut


def test_mixed_forms_keep_their_order_across_tokenizer_batches(load):
    chat = [user("Q"), assistant("A"), user("R"), assistant("B")]
    rows = [{"text": "The sky"}, {"messages": chat}, {"prompt": "Q", "completion": "A"}]
    assert labels(load(rows * 100)[0]) == [labels(load([row])[0])[0] for row in rows] * 100


@pytest.mark.parametrize(
    ("row", "message"),
    [({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role 'narrator'"), ({"text": "\ud83d"}, "half")],
)
def test_a_bad_row_names_its_file_and_line(load, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{message}"):
        load([{"text": "The sky"}, row])


def test_options_are_used_and_checked(load):
    assert trained_text(*load([{"body": "The sky"}], columns={"text": "body"})) == [" sky<|im_end|>"]
    with pytest.raises(UserError, match=r"data\.train_on.*Did you mean assistant"):
        load([{"text": "The sky"}], train_on="assistent")


@pytest.mark.slow
def test_importing_loads_no_heavy_library():
    heavy = {"torch", "transformers", "tensorflow", "datasets", "pyarrow"}
    code = f"import sys, meshlm.inputs.corpus; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.slow
def test_the_real_smollm2_tokenizer_equals_trl(load):
    find_tokenizer(repository := locate("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.source"))
    folder = repository.folder
    rows = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in random_triples()]
    assert labels(load(rows, paired=True, max_length=64, folder=folder)[0]) == trl_dpo(
        [as_messages(row) for row in rows], folder, 64
    )
    theirs = [as_messages({"prompt": row["prompt"], "completion": row["chosen"]}) for row in rows]
    assert labels(load(rows, max_length=64, folder=folder)[0]) == trl_sft(theirs, folder, 64)
