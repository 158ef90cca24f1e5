"""The Python API, against the scripts' own code and transformers."""

import contextlib
import dataclasses
import json
import signal
import sys
import types

import datasets
import jax
import numpy as np
import pandas
import pytest
from test_engine import PROMPTS, SMALL, their_greedy
from tiny import column, random_tokens, run, script, their_logits, their_model

import meshlm
from meshlm import runtime
from meshlm.configs.loading import flatten, freeze
from meshlm.training.job import prepare

ONE = {"devices": jax.devices()[:1]}
pytestmark = pytest.mark.usefixtures("own_logging")


@pytest.fixture
def rows(pairs):
    return [json.loads(line) for line in pairs.read_text().splitlines()]


@pytest.mark.slow
def test_the_import_loads_nothing_and_every_name_is_there():
    code = "import importlib, sys; before = set(sys.modules); import meshlm; print(set(sys.modules) - before)"
    assert script("-c", code).strip() == "{'meshlm'}"
    assert all(getattr(meshlm, name).__name__ == name for name in meshlm.__all__)


def test_configs_are_merged_checked_saved_and_read_again(tmp_path):
    first = meshlm.make_config("smol_grpo", {"train.steps": 3, "lora": {"targets": ["q", "v"]}}, train={"steps": 5})
    second = meshlm.make_config(first, seed=7, run_dir=tmp_path, data={"columns": {"prompt": "q"}})
    assert (first.seed, second.seed, second.train.steps, second.lora.targets) == (0, 7, 5, "q,v")
    meshlm.save_config(second, tmp_path / "saved.json")
    for start in (tmp_path / "saved.json", (tmp_path / "saved.json").read_text()):
        assert flatten(meshlm.make_config(start)) == flatten(second)
    for start, message in [
        ({"train": {"stepz": 1}}, "Did you mean train.steps"),
        ({"train.steps": 1.5}, "train.steps is 1.5"),
        ({"data.format": "print"}, "must be a function"),
        ({"data.train": [{"text": "a"}]}, "InMemory"),
        ("{'a'}", "not valid JSON"),
        (tmp_path / "absent.json", "cannot be read"),
    ]:
        with pytest.raises(meshlm.UserError, match=message):
            meshlm.make_config(start)
    with pytest.raises(meshlm.UserError, match=r"data\.format holds a function"):
        meshlm.save_config(meshlm.make_config(data={"format": print}), tmp_path / "code.json")


def test_rows_in_memory_and_the_users_functions_give_the_files_examples(settings, rows):
    def examples(**arguments):
        sampler = meshlm.Trainer(settings, **arguments, **ONE).job.loaders["data.train"].sampler
        return [(each.tokens.tolist(), each.trained.tolist()) for example in sampler.examples for each in example]

    def tokenize(row, tokenizer):
        prompt = tokenizer.render(row["prompt"], add_generation_prompt=True)
        texts = {name: tokenizer.render(row["prompt"] + row[name])[len(prompt) :] for name in ("chosen", "rejected")}
        return {f"{name}_ids": tokenizer.encode(text, False) for name, text in {"prompt": prompt, **texts}.items()}

    expected, table = examples(), datasets.Dataset.from_list(rows)
    for data in (
        rows,
        iter(rows),
        table,
        table.to_iterable_dataset(2),
        datasets.DatasetDict(train=table),
        pandas.DataFrame(rows),
    ):
        assert examples(data=data) == expected
    assert examples(data=[{"all": row} for row in rows], format=lambda row: row["all"]) == expected
    assert examples(data=rows, tokenize=tokenize) == expected
    for arguments, message in [
        (dict(data=[rows[0], {"prompt": "a"}]), r"in memory\), row 2: a preference objective needs"),
        (dict(data=[rows[0], 5]), "row 2: expected an object"),
        (dict(data=[settings["data.train"]]), "names of files"),
        (dict(data={"prompt": ["a"]}), "Give its rows"),
        (dict(tokenize=lambda row, tokenizer: [1]), r"line 1: data\.tokenize must return"),
    ]:
        with pytest.raises(meshlm.UserError, match=message):
            examples(**arguments)


@pytest.mark.slow
def test_an_own_loop_and_then_fit_are_the_scripts_run_and_free_the_devices(settings, rows, tmp_path):
    expected = run(settings | {"run_dir": str(tmp_path / "script")})
    trainer = meshlm.Trainer(settings, data=rows, eval_data=rows[:4], **ONE)
    losses = [trainer.step(batch)["loss"] for _, batch in zip(range(2), trainer.batches(), strict=False)]
    assert trainer.evaluate()["eval_loss"] < np.log(2)
    trainer.save()
    weight = trainer.params["blocks.0.mlp.up.weight"]
    shape, held = weight.shape, sum(each.shape == weight.shape for each in jax.live_arrays())
    del weight
    trainer.close()
    assert sum(each.shape == shape for each in jax.live_arrays()) <= held - 2 * 5  # gate and up, five times over
    np.testing.assert_array_equal(column(trainer.fit()), column(expected))
    assert losses == column(expected)[:2].tolist()
    saved = meshlm.make_config(tmp_path / "script" / "config.json")
    assert prepare(freeze(saved), **ONE).config.objective.name == "dpo"


@pytest.mark.slow
def test_an_interrupt_saves_and_a_notebooks_habits_lose_nothing(settings, rows, monkeypatch):
    trainer = meshlm.Trainer(settings, **ONE)
    next(trainer.batches())
    trainer = meshlm.Trainer(settings, **ONE)  # the cell is run again
    trainer.config.train.steps = 3
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "meshlm.training.callbacks.logger.Logger.before_step", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        trainer.fit()
    models = [trainer.model()]
    for batch in trainer.batches():
        trainer.step(batch)
        models.append(trainer.model())
    assert [each.config.model.source[-2:] for each in models] == ["@1", "@2", "@3"]
    with pytest.raises(meshlm.UserError, match="other examples"):
        meshlm.Trainer(settings, data=rows[1:], **ONE)


def test_an_own_objective_sees_the_edited_batch(settings, rows):
    def compute(scores):
        loss = meshlm.Mean(-scores.log_prob.sum(), scores.length.sum())
        return {"loss": loss, "tokens": meshlm.Mean(scores.length.sum(), scores.present.sum())}

    def last_few(examples, step):
        return [(dataclasses.replace(each, trained=np.arange(len(each.tokens))[::-1] <= step),) for (each,) in examples]

    arguments = dict(objective=meshlm.Objective(compute), train={"steps": 2}, **ONE)
    assert column(meshlm.Trainer(settings, edit_batch=last_few, **arguments).fit(), "tokens").tolist() == [1, 2]
    arguments["run_dir"] = settings["run_dir"] + "2"
    with pytest.raises(meshlm.UserError, match="must return 4 examples"):
        meshlm.Trainer(settings, edit_batch=lambda examples, step: examples[1:], **arguments).fit()


def test_a_model_generates_streams_exports_and_lets_go(llama, tmp_path):
    model, greedy = meshlm.load(llama, mesh={"tensor": 2}, **SMALL), dict(temperature=0, max_tokens=8, ignore_eos=True)
    expected = [tokens[:8] for tokens in their_greedy(llama, PROMPTS[:2])]
    assert [each.token_ids for each in model.complete(PROMPTS[:2], **greedy)] == expected
    asked = [{"role": "user", "content": "What is blue"}]
    text = model.generate(asked, **greedy)
    assert text == model.chat("What is blue", **greedy) == "".join(model.stream(asked, **greedy)) != ""
    assert model.chat(asked, **greedy) == text
    assert model.generate([asked, "The sky"], **greedy) == [text, model.generate("The sky", **greedy)]
    stream = model.stream(asked, **greedy)
    next(stream)
    with pytest.raises(meshlm.UserError, match="still open"):
        model.generate("The")
    stream.close()
    with pytest.raises(meshlm.UserError, match="Did you mean max_tokens"):
        model.generate("The", max_new_tokens=1)
    held = sum(each.nbytes for each in jax.live_arrays())
    model.close()
    assert sum(each.nbytes for each in jax.live_arrays()) < held - (llama / "model.safetensors").stat().st_size

    tokens = random_tokens()
    np.testing.assert_array_equal(their_logits(model.export(tmp_path / "hf"), tokens), their_logits(llama, tokens))
    folders = llama, meshlm.load(llama, quantize="int8").export(tmp_path / "int8")
    exact, rounded = (their_model(each).model.layers[0].mlp.up_proj.weight for each in folders)
    assert 0 < (rounded - exact).abs().max() <= exact.abs().max() / 254  # half a step


@pytest.mark.slow
def test_a_tuned_reward_model_scores_and_judges_rollouts_and_the_result_is_evaluated(settings, rows, tmp_path):
    trainer = meshlm.Trainer(settings, objective="reward", eval_data=rows[:1], train={"steps": 1}, **ONE)
    chosen = trainer.step(next(trainer.batches()))["eval_reward_chosen"]
    judge = trainer.model(mesh={"data": -1, "fsdp": 1})
    assert judge.score(rows[0]["prompt"], [rows[0]["chosen"][0]["content"]]) == pytest.approx([chosen], abs=1e-4)

    grpo = dict(objective={"name": "grpo", "group_size": 2}, sampling={"max_tokens": 4}, serve={"step_tokens": 16})
    trainer = meshlm.Trainer(settings, rewards=[judge], run_dir=tmp_path / "grpo", **grpo, **ONE)
    assert trainer.step(next(trainer.batches()))["reward_std"] > 0
    (tmp_path / "quiz.jsonl").write_text(json.dumps({"q": "The sky is", "choices": ["blue", "blue"], "answer": 0}))
    task = dict(task="quiz", dataset_path="json", dataset_kwargs={"data_files": {"test": str(tmp_path / "quiz.jsonl")}})
    task |= dict(test_split="test", output_type="loglikelihood", doc_to_text="q", doc_to_target="blue")
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    assert trainer.model(**SMALL).evaluate("quiz", task_dir=tmp_path)["quiz"]["perplexity,none"] > 1


def test_a_platform_that_comes_too_late_is_refused(llama):
    jax.devices()
    meshlm.load(llama, platform="cpu")
    with pytest.raises(meshlm.UserError, match="JAX has started on cpu"):
        meshlm.load(llama, platform="tpu")


def test_a_section_given_as_a_value_is_called_a_section():
    with pytest.raises(meshlm.UserError, match=r"lora is a section of the config. Set its keys, such as lora\."):
        meshlm.make_config(lora=8)


@pytest.mark.slow
def test_the_time_limit_counts_from_fit(settings, monkeypatch):
    with monkeypatch.context() as long_ago:
        long_ago.setattr("meshlm.training.callbacks.stopping.time", types.SimpleNamespace(monotonic=lambda: -1e6))
        trainer = meshlm.Trainer(settings | {"train.time_limit": "1h"}, **ONE)
    assert len(trainer.fit()) == 4
    assert len(meshlm.Trainer(settings | {"train.time_limit": "0.001s", "train.steps": 2}, **ONE).fit()) == 1


@pytest.mark.parametrize(("chips", "platform"), [(4, ""), (4, "cpu"), (0, "")])
def test_a_tpu_machine_without_the_library_does_not_fall_back_to_its_cpu(monkeypatch, chips, platform):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(runtime.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (chips, None))
    config = types.SimpleNamespace(values=jax.config.values | {"jax_platforms": platform}, update=lambda *_: None)
    monkeypatch.setattr(runtime, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setattr(runtime, "skip_absent_tpus", lambda: None)
    refused = pytest.raises(meshlm.UserError, match=r"jax\[tpu\]")
    with refused if chips and not platform else contextlib.nullcontext():
        runtime.start("")
