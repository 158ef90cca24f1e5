"""Run folders: resuming, refusing, evaluating and logging."""

import json
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import column, run, write_model, write_rows

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.training import memory
from meshlm.training.job import prepare
from meshlm.weights.checkpoints import saved_steps


@pytest.mark.parametrize(("precompute", "devices"), [(False, 4), (True, 1)])
@pytest.mark.quick_cases(1)
def test_a_resumed_run_is_the_run_that_would_have_been(settings, llama, tmp_path, precompute, devices):
    source, folder = shutil.copytree(llama, tmp_path / "source"), tmp_path / "run"
    settings |= {"model.source": str(source), "data.shuffle": True, "train.steps": 6, "checkpoint.every": 2}
    settings |= {"objective.precompute_reference": precompute}
    unbroken = run(settings | {"run_dir": str(tmp_path / "unbroken"), "checkpoint.keep": 1})
    assert saved_steps(tmp_path / "unbroken") == [6]

    run(settings | {"train.steps": 3})  # as if killed after step 3, while writing a line and a checkpoint
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    (folder / "checkpoints" / "4.orbax-checkpoint-tmp").mkdir()
    shutil.rmtree(source)  # the folder is enough
    run(settings, devices)

    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert column(lines, "step").tolist() == [1, 2, 3, 4, 5, 6]
    np.testing.assert_allclose(column(lines), column(unbroken), atol=1e-5 if devices > 1 else 0, rtol=0)
    board = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    np.testing.assert_allclose([event.value for event in board], column(lines), rtol=1e-6)
    assert run(settings) == lines  # a finished run does nothing more


def test_a_different_run_is_refused_and_nothing_is_touched(settings, tmp_path, stand_in_step):
    rows = write_rows(tmp_path / "rows.jsonl", paired=True)
    settings |= {"data.train": str(rows), "train.steps": 1, "checkpoint.last": True}
    run(settings)
    files = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    for key, value in {"objective.beta": 0.3, "model.source": "a/b", "seed": 1, "data.train_on": "all"}.items():
        with pytest.raises(UserError, match=f"different run: {key} was"):
            run(settings | {key: value})
    write_rows(rows, paired=True, seed=1)
    with pytest.raises(UserError, match=r"different run: data\.train gives other examples"):
        run(settings)
    assert files == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}


def test_a_changed_source_or_a_lost_reference_is_refused_and_evaluation_may_be_added(settings, tmp_path, stand_in_step):
    settings |= {"model.source": str(write_model(tmp_path / "source")), "train.steps": 1, "checkpoint.last": True}
    run(settings)
    settings |= {"train.steps": 2, "data.eval": settings["data.train"]}
    assert column(run(settings), "eval_step").tolist() == [2]
    shutil.rmtree(tmp_path / "run" / "reference")
    with pytest.raises(UserError, match="cannot go on without its reference"):
        run(settings)
    write_model(tmp_path / "source", seed=1)
    with pytest.raises(UserError, match=r"the files of model\.source have changed"):
        run(settings)


def test_a_folder_of_other_files_is_refused(settings, llama):
    with pytest.raises(UserError, match="not a run's"):
        run(settings | {"run_dir": str(llama)})


def test_two_jobs_cannot_share_a_folder(settings):
    job = prepare(load_config(overrides=settings), jax.devices()[:1])
    job.folder.claim(job.source, job.tokenizer, {})
    with pytest.raises(UserError, match="another job is running"):
        run(settings)
    job.folder.release()


def test_evaluation_logging_and_epochs(settings):
    settings |= {"objective.name": "sft", "data.eval": settings["data.train"], "eval.every": 4, "log.every": 3}
    lines = run(settings | {"train.steps": 0, "train.epochs": 1.5})
    assert column(lines, "eval_step").tolist() == [0, 4, 6]
    assert column(lines, "step").tolist() == [3, 4, 6]
    # All rows in one step: its loss is their mean over tokens, which evaluation in batches of four must equal.
    whole = run(settings | {"run_dir": settings["run_dir"] + "2", "train.batch_size": 14, "train.steps": 1})
    assert column(lines, "eval_loss")[0] == pytest.approx(column(whole)[0], abs=1e-5)
    assert column(lines, "eval_loss")[-1] < column(lines, "eval_loss")[0]


def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_read(settings, llama, tmp_path, monkeypatch):
    source = shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(memory, "device_memory", lambda device: 100_000)
    with pytest.raises(UserError, match=r"(?s)does not fit: it needs at least .* GB.*precompute_reference"):
        run(settings | {"model.source": str(source)})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.learning_rat": "1"}, r"Did you mean optimizer\.learning_rate"),
        ({"optimizer.lr": "1"}, r"Did you mean optimizer\.learning_rate"),
        ({"model.param_dtype": "float16"}, "too narrow"),
        ({"model.preset": "llama3-8b"}, r"Did you mean llama3\.1-8b"),
        ({"batch_size": "1"}, r"Did you mean eval\.batch_size or train\.batch_size"),
        ({"train.steps": "ten"}, r"train\.steps takes a whole number"),
        ({"train.batch_size": "0"}, r"train\.batch_size is 0; it must be above 0"),
        ({"objective.name": "dop"}, r"objective\.name is 'dop'"),
        ({"optimizer.schedule": "cos"}, r"optimizer\.schedule is 'cos'"),
        ({"objective.loss": "ipo", "objective.label_smoothing": "0.1"}, "belongs to the sigmoid loss"),
        ({"mesh.data": "3"}, "must multiply to 4"),
        ({"model.source": "/no/such/model"}, "there is no folder"),
        ({"data.train": ""}, r"data\.train is not set"),
        ({"data.columns.prompt": "question"}, "question"),
        ({"data.max_length": "8"}, r"max_length"),
    ],
)
def test_a_mistake_is_named(settings, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        run(settings | changes, devices=4)
    assert not (tmp_path / "run").exists()


def test_a_tokenizer_larger_than_the_model_is_refused(settings, tmp_path):
    with pytest.raises(UserError, match="only 200 ids"):
        run(settings | {"model.source": str(write_model(tmp_path / "small", vocab_size=200))})
