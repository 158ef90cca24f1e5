"""A run goes on after damage, a power cut or a bad row, and says how."""

import contextlib
import json
import re

import jax
import pytest
from test_survival import largest, read_metrics
from tiny import column, run, script

import meshlm
from meshlm import cli
from meshlm.configs.base import TokenizerConfig, WandbConfig
from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.planning.planner import open_sources
from meshlm.training.models import open_model
from meshlm.training.reporting.metrics import MetricsWriter
from meshlm.weights.checkpoints import saved_steps
from meshlm.weights.hub import Unreachable


@pytest.fixture
def settings(settings):
    return settings | {"objective.name": "sft"}


def test_save_writes_the_step_whose_checkpoint_was_damaged(settings, tmp_path, stand_in_step):
    folder = tmp_path / "run"
    run(settings | {"train.steps": 2, "checkpoint.every": 1})
    largest(folder / "checkpoints" / "2").unlink()
    with meshlm.Trainer(settings, devices=jax.devices()[:1]) as trainer:
        trainer.save()  # the step that it fell back to has its checkpoint
        assert saved_steps(folder) == [1]
        assert trainer.step(next(trainer.batches()))["step"] == 2
        trainer.save()
    assert saved_steps(folder) == [1, 2]


@pytest.mark.parametrize(
    "tail",
    [
        b"\0" * 4096,
        b'{"step": 3, "lo' + b"\0" * 4096,
        b"\0" * 4096 + b"\n",
        b'{"step": 3, "text": "\xc3' + b"\0" * 4096 + b'\xa9", "loss": 1.0}\n{"step": 9, "loss": 1.0}\n',
    ],
    ids=["after a line", "within a line", "before a line break", "between blocks that were written"],
)
def test_logs_that_a_power_cut_left_with_nul_bytes_are_resumed(tmp_path, tail):
    lines = [{"step": step, "loss": 1 / step} for step in (1, 2, 3)]
    texts = [json.dumps(line).encode() + b"\n" for line in lines]
    for name in ("metrics.jsonl", "completions.jsonl"):
        (tmp_path / name).write_bytes(texts[0] + texts[1] + tail)
    with contextlib.closing(MetricsWriter(tmp_path, 2, all_hosts=False, wandb=WandbConfig(), settings={})) as metrics:
        metrics.write(lines[2])
        metrics.write_completions(3, [{"loss": 1 / 3}])
        metrics.flush()
    assert metrics.lines == lines
    for name in ("metrics.jsonl", "completions.jsonl"):
        assert (tmp_path / name).read_bytes() == b"".join(texts)


@pytest.mark.slow
def test_the_advice_after_a_streams_bad_row_names_it_and_works(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("meshlm.training.datasets.SAMPLED_STEPS", 2)  # so that a small file is not all read beforehand
    monkeypatch.setattr("meshlm.inputs.streams._UNSHUFFLED_TOKENS", 64)
    file = tmp_path / "rows.jsonl"
    good = json.dumps({"text": "the sky is blue", "unused": "x" * 20_000})
    rows = [good] * 100
    rows[90] = good.replace('"text"', '"txet"')
    file.write_text("\n".join(rows) + "\n")
    settings |= {"data.train": str(file), "data.stream_bytes": 0, "train.steps": 25}
    with pytest.raises(UserError, match=r"Fix line 91 of \S*rows.jsonl, then run the same command") as error:
        run(settings)
    step = int(re.search(r"to continue from step (\d+)\.", str(error.value))[1])
    assert saved_steps(tmp_path / "run") == [step]
    rows[90] = json.dumps({"text": "shorter"}).ljust(len(good))
    file.write_text("\n".join(rows) + "\n")
    run(settings)
    assert column(read_metrics(tmp_path / "run"), "step").tolist() == list(range(1, 26))


def test_fields_beside_a_source_must_be_its_own(llama, tmp_path, monkeypatch):
    recipe = tmp_path / "recipe.json"
    recipe.write_text(json.dumps({"model": {"preset": "tiny", "fields": {"hidden_size": 32, "num_hidden_layers": 3}}}))
    with pytest.raises(UserError, match=r"sets num_hidden_layers to 3, but .* has 2") as error:
        open_model(load_config(str(recipe), {"model.source": str(llama)}).model, TokenizerConfig())
    _, fix = cli.split_overrides(re.findall(r"--config\.\S+\}", str(error.value)))
    for fields in (fix, {"model.fields": '{"num_hidden_layers": 2}'}):
        model = load_config(str(recipe), {"model.source": str(llama), **fields}).model
        assert open_model(model, TokenizerConfig()).arch.num_layers == 2

    def out_of_reach(source):
        raise Unreachable("gated")

    monkeypatch.setattr("meshlm.training.models.open_source", out_of_reach)
    assert open_sources(load_config(str(recipe), {"model.source": "some/model"})).source.arch.num_layers == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ("", "sft on "),
        pytest.param("import orbax.checkpoint", "sft on ", marks=pytest.mark.exhaustive),
        pytest.param(
            "logging.basicConfig(level='INFO', format='own: %(message)s')", "own: sft on ", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_plain_program_gets_the_log_once(settings, setup, shown):
    output = script("-c", f"import logging, meshlm\n{setup}\nmeshlm.Trainer({settings!r})")
    assert re.search(f"^{shown}", output, re.MULTILINE) and output.count("sft on ") == 1
