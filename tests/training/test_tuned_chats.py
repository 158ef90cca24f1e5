"""Runs on conversations: trees give each turn's own loss, a tuned base model stops, and a run keeps its date."""

import json
import os

import jax
import pytest
import torch
import transformers
from real_templates import EOS, FOLDER, source_of, write_with_template
from test_run_identity import edit_config
from tiny import column, run, their_model, write_model

import meshlm
from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.training.job import prepare
from meshlm.training.saving.data_record import DataRecord


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def chat(*contents, **fields):
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    return [turn | (fields if turn["role"] == "assistant" else {}) for turn in turns]


def test_a_trees_loss_is_that_of_its_turns_alone_in_transformers(settings, tmp_path):
    model = write_with_template(write_model(tmp_path / "model", vocab_size=400), source_of("qwen3"))
    chats = [
        chat("What", "blue", "and", "green", "sky", "is", reasoning_content=thought) for thought in ("the", "to in")
    ]
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    settings |= {"model.source": str(model), "data.train": data, "objective.name": "sft", "train.batch_size": 2}
    ours = column(run(settings | {"train.steps": 1, "data.max_length": 128}))[0]

    tokenizer, theirs, losses = transformers.AutoTokenizer.from_pretrained(model), their_model(model), []
    for messages in (messages[:stop] for messages in chats for stop in (2, 4, 6)):
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        logits = theirs(ids[None]).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none").tolist()
    assert ours == pytest.approx(sum(losses) / len(losses), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_base", "qwen3", "llama3", "gemma3", "mistral"])
def test_a_tuned_base_model_ends_its_answer_here_and_in_transformers(name, tmp_path):
    """The base has no template, lacks most of its control tokens, and has an EOS that only Mistral's writes."""
    base = write_model(tmp_path / "base", vocab_size=400, eos_token_id=0, tie_word_embeddings=False)
    (base / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|im_start|>", "eos_token": EOS})
    )
    messages = chat("What is the sky", "blue and green")
    trainer = meshlm.Trainer(
        model=str(base),
        data=[{"messages": messages}],
        run_dir=str(tmp_path / "run"),
        tokenizer={"chat_template": str(FOLDER / f"{name}.jinja")},
        optimizer={"learning_rate": 2e-2},
        train={"steps": 40, "batch_size": 1},
        log={"display": "none", "lean": True},
        devices=jax.devices()[:1],
    )
    trainer.fit()
    with trainer.model(serve={"cache_bytes": 2**20, "max_sequences": 1}) as model:
        (answer,) = model.complete([messages[:1]], temperature=0, max_tokens=60)
        export = model.export(tmp_path / "hf")
    assert answer.finish_reason == "stop" and answer.text.endswith("blue and green")

    prompt = transformers.AutoTokenizer.from_pretrained(export).apply_chat_template(
        messages[:1], add_generation_prompt=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(export).generate(**prompt, max_new_tokens=60)
    assert theirs[0, prompt["input_ids"].shape[1] :].tolist() == answer.token_ids


def test_the_configs_ignored_columns_and_template_variables_reach_the_rows(settings, tmp_path):
    model = write_with_template(write_model(tmp_path / "model", vocab_size=400), source_of("qwen3"))
    data = write_rows(
        tmp_path / "chats.jsonl", [{"messages": chat("What", "blue"), "hint": "the sky", "notes": "a b c"}]
    )
    settings |= {"model.source": str(model), "data.train": data, "objective.name": "sft"}

    def trained(changes):
        job = prepare(load_config(overrides=settings | changes), jax.devices()[:1])
        ((sequence,),) = job.loaders["data.train"].sampler.examples
        return job.tokenizer.decode(sequence.tokens[sequence.trained])

    with pytest.raises(UserError, match=r"data\.ignore_columns=hint,notes"):
        trained({})
    assert trained({"data.ignore_columns": "hint,notes"}) == "<think>\n\n</think>\n\nblue<|im_end|>\n"
    changes = {"data.ignore_columns": ["hint", "notes"], "data.chat_template_kwargs.enable_thinking": "False"}
    assert trained(changes) == "blue<|im_end|>\n"


def test_a_run_under_a_template_that_writes_the_date_resumes_on_a_later_day(settings, tmp_path):
    settings |= {"tokenizer.chat_template": str(FOLDER / "llama3_2.jinja"), "data.max_length": 256}
    config, folder = load_config(overrides=settings), tmp_path / "run"

    def fingerprints(job):
        return {"data.train": job.loaders["data.train"].sampler.fingerprint()}

    def resume():
        job = prepare(config, jax.devices()[:1])
        job.folder.identity.check_data(fingerprints(job))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DataRecord, "date", "2001-09-09")
        job = prepare(config, jax.devices()[:1])
        job.folder.claim(job.source, job.tokenizer, fingerprints(job))
        job.folder.release()
    (folder / "metrics.jsonl").write_text('{"step": 1}\n')
    resume()
    edit_config(folder, lambda saved: saved.pop("date"))  # as the release stored it
    with pytest.raises(UserError, match="other examples"):
        resume()
    os.utime(folder / "tokenizer" / "tokenizer_config.json", (10**9 + 36000,) * 2)  # about noon on that day
    resume()
