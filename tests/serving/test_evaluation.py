"""Evaluation against the harness's own transformers model."""

import json
import sys

import jax
import numpy as np
import pytest
from lm_eval import evaluator
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from quick_engine import with_few_sizes
from tiny import script, write_model
from tiny_tokenizer import write_tokenizer

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.serving import evaluation
from meshlm.serving.engine.engine import load_engine
from meshlm.serving.torch_backend import load_torch_backend

LENGTH = 96
LONG = "The sky is blue and green to the man. " * 12
QUESTIONS = [
    {"goal": f"What is {word}", "sol1": f"the {word}", "sol2": "blue sky", "label": number % 2}
    for number, word in enumerate(["green", "in", "kind", "on", "to", "at"])
]


def configure(source):
    return load_config(overrides={"model.source": str(source), "serve.max_length": LENGTH})


def their_harness(source):
    # Its cache of logits misreads two requests that have the same tokens and split them at different places.
    return HFLM(str(source), dtype="float32", device="cpu", max_length=LENGTH - 1, logits_cache=False)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0, ("demo", 0, 1)) for each in arguments]


@pytest.fixture(scope="module", params=["jax", "torch with BOS"])
def models(request, llama, tmp_path_factory):
    if request.param == "jax":
        engine = with_few_sizes(load_engine(configure(llama), jax.devices()[:1]))
        return evaluation.HarnessModel(engine), their_harness(llama)
    source = write_tokenizer(write_model(tmp_path_factory.mktemp("bos")), add_bos=True)
    return evaluation.HarnessModel(load_torch_backend(configure(source))), their_harness(source)


@pytest.fixture
def task_dir(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "demo",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "fewshot_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "goal",
        "doc_to_target": "sol1",
        "metric_list": [{"metric": "perplexity", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "demo.yaml").write_text(json.dumps(task))
    return str(tmp_path)


def test_scores_equal_the_harness_own_also_when_cut_or_split_in_a_word(models):
    pairs = [("The sky is", " blue"), ("The sky is \n", "green"), ("", "The sky"), ("The sk", "y is é"), (LONG, " the")]
    pairs += [("<|endoftext|>The", " sky"), *((f"The {word}", " sky") for word in ("ma", "na", "po"))]
    pairs += [("What is", models[1].generate_until(requests(("What is", {"max_gen_toks": 1})))[0])]
    ours, theirs = (model.loglikelihood(requests(*pairs)) for model in models)
    np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), atol=1e-3)


def test_rolling_scores_equal_the_harness_own_over_several_windows(models):
    ours, theirs = (model.loglikelihood_rolling(requests((LONG,), ("The sky",))) for model in models)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_generated_text_equals_the_harness_own(models):
    stops = [[], ["gr", " n"], ["<|im_start|>"]]
    asked = [(text, {"until": until, "max_gen_toks": 12}) for text in ("What is", LONG) for until in stops]
    ours, theirs = (model.generate_until(requests(*asked)) for model in models)
    assert ours == theirs and ours[0] != ours[1]


def test_an_opened_answer_is_continued_as_in_the_harness(models):
    history = [{"role": "user", "content": "What is"}, {"role": "assistant", "content": "The answer is "}]
    ours, theirs = (model.apply_chat_template(history, add_generation_prompt=False) for model in models)
    assert ours == theirs


@pytest.mark.parametrize("options, message", [({"num_beams": 4}, "num_beams"), ({"max_gen_toks": 500}, "is 500")])
def test_generation_settings_that_cannot_be_met_are_refused(models, options, message):
    with pytest.raises(UserError, match=f"task demo.*{message}"):
        models[0].generate_until(requests(("The", options)))


def test_a_local_task_with_shots_limit_and_template_scores_as_in_the_harness(
    llama, task_dir, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)  # it starts several programs
    config, tasks = configure(llama), evaluation.load_tasks(["demo"], task_dir)
    assert tasks.manager.all_tasks == ["demo"]
    results = evaluation.evaluate(
        load_torch_backend(config),
        tasks,
        model=config.model,
        serve=config.serve,
        seed=config.seed,
        num_fewshot=1,
        limit=4,
        chat_template=True,
    )
    evaluation.report(results, tmp_path / "results.json")
    options = {"task_manager": tasks.manager, "num_fewshot": 1, "limit": 4, "apply_chat_template": True}
    expected = evaluator.simple_evaluate(their_harness(llama), tasks=["demo"], **options)["results"]["demo"]
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["results"]["demo"]["perplexity,none"] == pytest.approx(expected["perplexity,none"], rel=1e-5)
    assert saved["config"]["model"] == str(llama) and "|demo" in capsys.readouterr().out


def test_missing_data_names_the_task(task_dir, tmp_path):
    (tmp_path / "rows.jsonl").unlink()
    with pytest.raises(UserError, match="task demo or its data"):
        evaluation.load_tasks(["demo"], task_dir)


def test_without_the_harness_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "meshlm.serving.evaluation")
    with pytest.raises(UserError, match="pip install"):
        __import__("meshlm.serving.evaluation")


@pytest.mark.slow
def test_an_unknown_task_gets_the_nearest_name():
    with pytest.raises(UserError, match="Did you mean hellaswag"):
        evaluation.load_tasks(["helaswag"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_piqa_benchmark_gives_both_sides_the_same_accuracy(llama, tmp_path):
    (tmp_path / "questions").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "labels").write_text("\n".join(str(row["label"]) for row in QUESTIONS))
    table = script("-m", "end_to_end.benchmarks.piqa", tmp_path / "questions", tmp_path / "labels", f"--model={llama}")
    ours, theirs = (line.split("|")[2:5] for line in table.splitlines()[-2:])
    assert ours == theirs
