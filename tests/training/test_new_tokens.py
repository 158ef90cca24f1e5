"""Tokens that a run adds, or that its base has never learned: their ids, their rows, and their way to an export."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from test_engine import engine_for, results
from test_lora import write_adapter
from test_model_folders import auto_peft, exported
from tiny import column, random_tokens, run, their_logits, their_model, write_model
from tiny_tokenizer import CHATML, VOCAB_SIZE, write_tokenizer

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.inputs.tokenizer.tokenizer import Tokenizer
from meshlm.serving.engine.request import Sampling
from meshlm.training.job import prepare
from meshlm.weights.peft_export import export_peft
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import open_tokenizer, source_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TURNS = CHATML.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<end_of_turn>")
TOKENS = np.concatenate([random_tokens(1, 12), [[1, 384, 385, 386, 2, 5]]], 1)
LORA = {"lora.rank": 4, "optimizer.learning_rate": 1e-2, "checkpoint.last": True}


@pytest.fixture
def adding(settings, tmp_path):
    """A job that adds a word, and the two control tokens of another template."""
    (tmp_path / "turns.jinja").write_text(TURNS)
    return settings | {"tokenizer.add_tokens": '["blue"]', "tokenizer.chat_template": str(tmp_path / "turns.jinja")}


def job_for(settings, devices=1):
    return prepare(load_config(overrides=settings), jax.devices()[:devices])


def served_log_probs(engine, tokens, adapters=("",)):
    requests = [(tokens[0].tolist(), Sampling(0, logprobs=0, prompt_logprobs=True, adapter=each)) for each in adapters]
    return [[each.logprob for each in update.prompt_logprobs[1:]] for update in results(engine, requests)]


def log_probs(model, tokens):
    return (
        torch.tensor(their_logits(model, tokens)[0, :-1])
        .log_softmax(-1)
        .numpy()[np.arange(tokens.size - 1), tokens[0, 1:]]
    )


def write_untrained(folder, matrix="lm_head", **fields):
    """<|im_start|> and <|im_end|> have all but the row of a spare token, as in Llama 3's and Qwen2.5's bases."""
    model = their_model(write_model(folder, **fields))
    with torch.no_grad():
        weight = (model.lm_head if matrix == "lm_head" else model.get_input_embeddings()).weight
        weight[1:3] = weight[-1] + 1e-4 * torch.randn(2, 32) if matrix == "lm_head" else 1e-21
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("qwen2_5", set()),
        ("gemma", {"<start_of_turn>", "<end_of_turn>"}),
        ("llama3", {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"}),
        ("phi3", {"<|system|>", "<|user|>", "<|assistant|>", "<|end|>"}),
        ("{% for m in messages %}{# <|no|> #}[INST]<|{{ m.role }}|><think>{% endfor %}", None),
    ],
)
def test_a_templates_control_tokens_are_found(tmp_path, name, tokens):
    source = name if tokens is None else (TEMPLATES / f"{name}.jinja").read_text()
    tokens = {"[INST]", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"} if tokens is None else tokens
    assert set(Tokenizer.load(write_tokenizer(tmp_path, source)).missing_control_tokens()) == tokens


def test_new_tokens_get_transformers_ids_and_rows_in_the_model_and_its_reference(adding, llama, tmp_path, caplog):
    other = write_model(tmp_path / "other", "phi", seed=1)
    with caplog.at_level("INFO"):
        job = job_for(adding | {"objective.reference": str(other)})
    assert "adds 2 token(s) to the vocabulary: <start_of_turn> <end_of_turn>" in caplog.text
    theirs = transformers.AutoTokenizer.from_pretrained(llama)
    theirs.add_tokens(["blue"])
    theirs.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    ids = job.tokenizer.encode(text := "<start_of_turn>The sky is blue<end_of_turn>")
    assert ids == theirs.encode(text) and {384, 385, 386} <= set(ids)
    assert job.tokenizer.decode(ids, skip_special_tokens=True) == "The sky is blue"

    for source, folder in ((job.source, llama), (job.reference, other)):
        model = their_model(folder)
        model.resize_token_embeddings(len(theirs))
        rows = {"embed.weight": model.get_input_embeddings().weight, "head.weight": model.lm_head.weight}
        for name, wanted in (rows | ({"head.bias": model.lm_head.bias} if folder == other else {})).items():
            for part in (slice(None), slice(380, 385), slice(385, 387)):
                ours = source.weights.read(name, (part,), np.dtype("float32"))
                np.testing.assert_allclose(ours, wanted.detach()[part], atol=1e-4)


def test_serving_adds_nothing_and_nor_does_a_template_whose_marks_the_model_knows_as_text(adding, llama, tmp_path):
    config = load_config(overrides=adding).tokenizer
    assert open_tokenizer(config, open_source(str(llama))).vocab_size == VOCAB_SIZE
    write_tokenizer(base := write_model(tmp_path / "base"), "Hello " + TURNS)
    assert job_for(adding | {"model.source": str(base)}).tokenizer.new_tokens == {"blue": VOCAB_SIZE}


def test_spare_rows_are_used_and_a_vocabulary_that_was_split_stays_so(adding, tmp_path):
    spare = write_model(tmp_path / "spare", vocab_size=400)
    job = job_for(adding | LORA | {"model.source": str(spare)})
    assert job.source.arch.vocab_size == 400
    assert dict(job.program.policy.weight_plan.lora.tokens) == dict.fromkeys(
        ("embed.weight", "head.weight"), (384, 385, 386)
    )
    embed = job_for(adding | {"mesh.tensor": 2}, 2).program.abstract_state.params["embed.weight"]
    assert embed.sharding.shard_shape(embed.shape) == (194, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.add_tokens": '[""]'}, "Give a list of texts"),
        ({"tokenizer.add_tokens": '["café"]'}, "would decode 'café' as"),
        ({"train.freeze": "embed"}, "new tokens could not be learned"),
    ],
)
def test_tokens_that_could_not_work_are_refused(adding, changes, message):
    with pytest.raises(UserError, match=message):
        job_for(adding | changes)


@pytest.mark.parametrize("matrix", ["lm_head", "embed_tokens", None])
def test_lora_trains_the_rows_of_template_tokens_that_were_never_learned_and_no_others(
    settings, llama, tmp_path, matrix
):
    base = write_untrained(tmp_path / "base", matrix) if matrix else llama
    params = job_for(settings | LORA | {"model.source": str(base)}).program.abstract_state.params
    ends = {name: each.shape for name, each in params.items() if not name.startswith("blocks.")}
    assert ends == ({"embed.rows": (2, 32), "head.rows": (2, 32)} if matrix else {})


def test_adapters_with_rows_of_their_own_share_a_batch_and_one_with_new_tokens_is_refused(llama, tmp_path):
    rows = {"a": {"embed_tokens": [1, 2], "lm_head": [2, 1]}, "b": {"lm_head": [2, 5]}}
    models = [their_model(llama)]
    for seed, (name, ids) in enumerate(rows.items()):
        models.append(
            write_adapter(llama, tmp_path / name, seed, target_modules=["q_proj"], trainable_token_indices=ids)
        )
    engine, tokens = (
        engine_for(llama, **{"serve.adapters": f"a={tmp_path}/a,b={tmp_path}/b"}),
        np.array([[9, 1, 2, 5, 7]]),
    )
    wanted = [log_probs(model, tokens) for model in models]
    np.testing.assert_allclose(served_log_probs(engine, tokens, ["", *rows]), wanted, atol=1e-4)
    Tokenizer.load(llama).with_tokens(["<new>"]).save(tmp_path / "a")
    with pytest.raises(UserError, match=r"serve\.adapters\.a adds tokens.*Serve it alone"):
        engine_for(llama, **{"serve.adapters": f"a={tmp_path}/a"})


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_rows_take_the_steps_that_peft_gives_them(settings, tmp_path, tied):
    base, ids = write_untrained(tmp_path / "base", tie_word_embeddings=tied), [1, 9, 40, 2, 1, 77, 383, 2]
    write_adapter(base, tmp_path / "start", task_type="CAUSAL_LM")
    (tmp_path / "row.jsonl").write_text(json.dumps({"input_ids": ids}))
    settings |= LORA | {"model.source": str(tmp_path / "start"), "data.train": str(tmp_path / "row.jsonl")}
    settings |= {"objective.name": "sft", "data.train_on": "all", "train.batch_size": 1, "train.steps": 3}
    ours = run(settings | {"model.head_chunk": 100, "optimizer.clip_norm": 0.0, "mesh.tensor": 2}, 2 if tied else 4)

    config = peft.LoraConfig.from_pretrained(tmp_path / "start")
    config.trainable_token_indices, config.inference_mode = {"embed_tokens": [1, 2], "lm_head": [1, 2]}, False
    model = peft.get_peft_model(their_model(base), config)
    model.load_state_dict({k: v for k, v in auto_peft(tmp_path / "start").state_dict().items() if "lora_" in k}, False)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-2)
    for line in ours:
        optimizer.zero_grad()
        (loss := model(torch.tensor([ids]), labels=torch.tensor([ids])).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
        np.testing.assert_allclose([line["loss"], line["gradient_norm"]], [loss.item(), norm.item()], rtol=1e-4)
        optimizer.step()
    merged, tokens = exported(settings["run_dir"], tmp_path / "merged"), np.array([ids])
    np.testing.assert_allclose(their_logits(merged, tokens), their_logits(model, tokens), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["lora", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("full", "qlora"))]
)
def test_new_tokens_are_trained_resumed_served_and_exported(adding, llama, tmp_path, kind):
    adding |= {"checkpoint.last": True, "tokenizer.source": str(llama)} | (LORA if kind != "full" else {})
    adding |= {"quant.weights": "nf4", "quant.block": 8, "quant.skip": "norm"} if kind == "qlora" else {}
    whole = run(adding | {"run_dir": str(tmp_path / "whole"), "train.steps": 3, "checkpoint.last": False})
    run(adding | {"train.steps": 2})
    np.testing.assert_allclose(column(run(adding | {"train.steps": 3})), column(whole), rtol=1e-5)
    assert whole[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)

    merged = their_model(exported(adding["run_dir"], tmp_path / "merged"))
    for weight in (merged.get_input_embeddings().weight, merged.lm_head.weight):
        assert torch.pdist(weight[VOCAB_SIZE:]).min() > 1e-4  # they began equal
    engine = engine_for(adding["run_dir"], **{"tokenizer.source": str(llama)})
    text = "blue<start_of_turn><end_of_turn>"
    assert engine.tokenizer.encode(text) == [384, 385, 386]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").encode(text) == [384, 385, 386]
    np.testing.assert_allclose(served_log_probs(engine, TOKENS)[0], log_probs(merged, TOKENS), atol=1e-4)
    if kind != "full":
        export_peft(source := open_source(adding["run_dir"]), source_tokenizer(source), tmp_path / "peft")
        again = auto_peft(tmp_path / "peft") if kind == "lora" else exported(tmp_path / "peft", tmp_path / "again")
        np.testing.assert_allclose(their_logits(again, TOKENS), their_logits(merged, TOKENS), atol=1e-4)
