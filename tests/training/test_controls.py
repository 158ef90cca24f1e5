"""The trainer's controls: optimizers, schedules, what trains, when a run stops, and which checkpoints stay."""

import math
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from tiny import column, run, script, their_model

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.layers.parameters import WeightSpec
from meshlm.training import loss_scale
from meshlm.training.job import prepare
from meshlm.training.means import Mean
from meshlm.training.optimizers import make_optimizer
from meshlm.training.schedules import make_schedule
from meshlm.training.step_metrics import divide
from meshlm.weights.checkpoints import saved_steps
from meshlm.weights.export import export_hf
from meshlm.weights.sources import open_preset, open_source

UP = "blocks.0.mlp.up.weight"


@pytest.fixture
def sft(settings):
    return settings | {"objective.name": "sft", "optimizer.learning_rate": 3e-3}


def weight(source, name=UP):
    return open_source(str(source)).weights.read(name, (), np.float32)


def optimizer_config(**changes):
    return load_config(overrides={f"optimizer.{key}": value for key, value in changes.items()}).optimizer


@pytest.mark.parametrize(
    ("changes", "oracle"),
    [
        ({"name": "sgd", "arguments": "momentum=0.9,nesterov=true"}, optax.sgd(0.1, 0.9, nesterov=True)),
        ({"name": "rmsprop", "arguments.decay": "0.5", "eps": 1e-3}, optax.rmsprop(0.1, 0.5, 1e-3)),
        ({"name": "lion", "weight_decay": 0.2}, optax.lion(0.1, weight_decay=0.2)),
        ({"name": "adafactor", "arguments": "multiply_by_parameter_scale=true"}, optax.adafactor(0.1)),
        ({"name": "muon", "weight_decay": 0.2}, optax.contrib.muon(0.1, weight_decay=0.2, consistent_rms=0.2)),
        ({"momentum_dtype": "bfloat16", "b1": 0.5}, optax.adamw(0.1, 0.5, mu_dtype=jnp.bfloat16, weight_decay=0)),
    ],
    ids=lambda value: value.get("name", "adamw") if isinstance(value, dict) else "",
)
def test_a_stack_of_layers_moves_as_optax_moves_each_layer_alone(changes, oracle):
    rng, shape = np.random.default_rng(0), (2, 128, 136)
    start, *gradients = rng.normal(size=(3, *shape)).astype(np.float32) * np.float32([1, 30])[:, None, None]
    ours = make_optimizer(optimizer_config(**changes), {UP: WeightSpec(shape, ("layers", None, None), is_matrix=True)})

    def follow(optimizer, params, gradients, sign):
        state = optimizer.init(params)
        for gradient in gradients:
            update, state = jax.jit(optimizer.update)({UP: gradient}, state, params)
            params = {UP: params[UP] + sign * update[UP]}
        return params[UP], {each.dtype for each in jax.tree.leaves(state)}

    found, dtypes = follow(ours, {UP: start}, gradients, -0.1)
    wanted, their_dtypes = follow(oracle, {UP: start[1]}, [each[1] for each in gradients], 1)
    np.testing.assert_allclose(found[1], wanted, atol=1e-4)
    assert dtypes == their_dtypes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adafactor", "muon"])
@pytest.mark.sampled(1)
def test_such_an_optimizer_resumes_on_another_mesh(sft, tmp_path, name):
    sft |= {"optimizer.name": name, "checkpoint.last": True, "train.batch_size": 14}
    unbroken = column(run(sft | {"run_dir": str(tmp_path / "unbroken")}))
    run(sft | {"train.steps": 2})
    np.testing.assert_allclose(column(run(sft | {"optimizer.offload": True}, 2)), unbroken, atol=1e-4)
    assert unbroken[-1] < unbroken[0]


@pytest.mark.parametrize(
    ("changes", "name", "arguments"),
    [
        ({"schedule": "cosine", "final_rate": 0.1}, "cosine_with_min_lr", {"min_lr": 0.1}),
        ({"schedule": "linear", "final_rate": 0.1}, "polynomial", {"lr_end": 0.1}),
        ({"schedule": "wsd", "decay_steps": 6}, "warmup_stable_decay", {"num_decay_steps": 6, "decay_type": "linear"}),
        ({"schedule": "wsd"}, "warmup_stable_decay", {"num_decay_steps": 3, "decay_type": "linear"}),
    ],
)
def test_schedules_equal_those_of_transformers(changes, name, arguments):
    theirs = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)], 1.0), 4, 30, arguments).lr_lambdas[0]
    ours = make_schedule(optimizer_config(learning_rate=1.0, warmup_steps=4, **changes), 30)
    np.testing.assert_allclose(list(map(ours, range(30))), list(map(theirs, range(30))), atol=1e-12)


@pytest.mark.parametrize(("warmup", "steps"), [("0.1", 30), ("0.1", 25), ("0.03", 7), ("1", 30), ("12", 30)])
def test_a_warm_up_below_one_is_a_share_of_the_run(warmup, steps):
    count = transformers.TrainingArguments.get_warmup_steps(types.SimpleNamespace(warmup_steps=float(warmup)), steps)
    theirs = transformers.get_scheduler("cosine", torch.optim.SGD([torch.zeros(1)], 1.0), count, steps).lr_lambdas[0]
    ours = make_schedule(optimizer_config(learning_rate=1.0, warmup_steps=warmup, schedule="cosine"), steps)
    np.testing.assert_allclose(list(map(ours, range(steps))), list(map(theirs, range(steps))), atol=1e-12)


def test_a_stream_is_counted_for_a_warm_up_that_is_a_share(sft):
    sft |= {"optimizer.warmup_steps": 0.25, "data.stream_bytes": 0, "train.steps": 0, "train.batch_size": 1}
    job = prepare(load_config(overrides=sft), jax.devices()[:1])
    assert job.steps > 12 and [job.schedule(step) for step in (2, 4, 5)] == pytest.approx([1.5e-3, 3e-3, 3e-3])


@pytest.mark.parametrize("shape", [(136, 128), (4, 32), (1, 32), (32,)])
def test_adafactor_moves_weights_as_in_transformers_trainer(shape):
    rng = np.random.default_rng(0)
    start, *gradients = 0.02 * rng.normal(size=(4, *shape)).astype(np.float32)
    weights = torch.nn.Parameter(torch.tensor(start))
    arguments = transformers.TrainingArguments(optim="adafactor", learning_rate=0.01, use_cpu=True)
    kind, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
    theirs = kind([weights], weight_decay=0.5, **settings)
    spec = WeightSpec(shape, (None,) * len(shape), is_matrix=True)
    ours = make_optimizer(optimizer_config(name="adafactor", weight_decay=0.5), {UP: spec}, decayed=[UP])
    params, update = {UP: start}, jax.jit(ours.update)
    state = ours.init(params)
    for gradient in gradients:
        weights.grad = torch.tensor(gradient)
        theirs.step()
        direction, state = update({UP: gradient}, state, params)
        params = {UP: params[UP] - 0.01 * direction[UP]}
    np.testing.assert_allclose(params[UP], weights.detach(), atol=1e-6)


def test_a_mean_whose_weights_sum_to_less_than_one_is_divided_by_that_sum(sft):
    program = prepare(load_config(overrides=sft | {"optimizer.name": "sgd"}), jax.devices()[:1]).program

    def gradient_norm(weight):
        ones = jax.tree.map(lambda each: np.ones(each.shape, each.dtype), program.update_arguments()[:3])
        *_, metrics = program.update(*ones, Mean(np.float32(1), np.float32(weight)), np.float32(0))
        return float(metrics["gradient_norm"])

    assert gradient_norm(0.25) == pytest.approx(4 * gradient_norm(1)) and np.isfinite(gradient_norm(0))
    assert divide({"loss": Mean(0.5, 0.25), "empty": Mean(0.0, 0.0)}) == {"loss": 2, "empty": 0}


def test_a_recipes_schedule_a_starting_step_and_checkpoints_without_the_optimizer(sft, tmp_path, caplog):
    sft |= {"optimizer.schedule": lambda updates: 0.0 if updates < 2 else 0.01 / updates, "train.steps": 5}
    whole = run(sft | {"run_dir": str(tmp_path / "whole")})
    np.testing.assert_allclose(column(whole, "learning_rate"), [0, 0, 0.005, 0.01 / 3, 0.0025])
    sft |= {"train.start_step": 2, "checkpoint.last": True, "checkpoint.optimizer": False}
    late = run(sft | {"train.steps": 4})
    assert (late[0]["step"], late[0]["loss"]) == (3, whole[2]["loss"])  # the same batch, and nothing had moved
    assert not (tmp_path / "run" / "checkpoints" / "4" / "optimizer").exists()
    assert column(run(sft), "step").tolist() == [3, 4, 5] and "optimizer starts afresh" in caplog.text


def test_smoothing_z_loss_accuracy_and_layer_norms_equal_pytorchs(sft):
    sft |= {"objective.label_smoothing": 0.2, "objective.z_loss": 0.01, "model.head_chunk": 150}
    sft |= {"train.batch_size": 14, "train.steps": 12, "checkpoint.every": 11, "optimizer.learning_rate": 2e-2}
    line = run(sft)[-1]
    export_hf(open_source(f"{sft['run_dir']}@11"), None, Path(f"{sft['run_dir']}-hf"), "auto", 10**9)
    model, logits, targets = their_model(f"{sft['run_dir']}-hf"), [], []
    for (sequence,) in prepare(load_config(overrides=sft)).loaders["data.train"].sampler.examples:
        ids, trained = torch.tensor(sequence.tokens).long(), torch.tensor(sequence.trained[1:])
        logits.append(model(ids[None]).logits[0, :-1][trained])
        targets.append(ids[1:][trained])
    logits, targets, entropy = torch.cat(logits), torch.cat(targets), torch.nn.functional.cross_entropy
    loss = entropy(logits, targets, label_smoothing=0.2) + 0.01 * logits.logsumexp(-1).square().mean()
    loss.backward()
    wanted = {
        "loss": loss,
        "perplexity": entropy(logits, targets).exp(),
        "accuracy": (logits.argmax(-1) == targets).float().mean(),
        "gradient_norm/layer_1": torch.nn.utils.get_total_norm(
            [each.grad for each in model.model.layers[1].parameters()]
        ),
        "gradient_norm/head": model.lm_head.weight.grad.norm(),
    }
    assert {name: line[name] for name in wanted} == pytest.approx(
        {name: each.item() for name, each in wanted.items()}, 1e-4
    )
    assert 0.05 < line["accuracy"] < 1


def test_frozen_weights_stay_and_only_chosen_weights_decay(settings, llama):
    settings |= {"train.freeze": "embed_tokens,layers.0.mlp", "checkpoint.last": True, "optimizer.name": "sgd"}
    settings |= {"optimizer.decayed": "mlp,norm", "optimizer.weight_decay": 100.0}
    assert "embed.weight" not in prepare(load_config(overrides=settings)).program.abstract_state.gradient
    run(settings | {"train.steps": 1})
    assert run(settings | {"train.steps": 2})[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)

    def ratio(name):
        return weight(settings["run_dir"], name) / weight(llama, name)

    assert (ratio("embed.weight") == 1).all() and (ratio(UP)[0] == 1).all()
    assert np.median(ratio(UP)[1]) == pytest.approx(0.97**2, 1e-3) == np.median(ratio("norm.weight"))
    assert np.median(ratio("head.weight")) == pytest.approx(1, 1e-3) and (ratio("head.weight") != 1).any()


def test_the_time_limit_saves_and_the_same_command_goes_on(sft, tmp_path, stand_in_step):
    for steps in (1, 2):
        assert len(run(sft | {"train.time_limit": "0h0.001s"})) == steps == saved_steps(tmp_path / "run")[-1]
    assert len(run(sft | {"train.time_limit": "2h30m"})) == 4


def test_the_best_checkpoint_is_kept_and_can_be_evaluated_alone(sft, tmp_path):
    sft |= {"data.eval": sft["data.train"], "eval.batch_size": 3, "eval.steps": 2, "train.steps": 5}
    sft |= {"optimizer.schedule": lambda updates: 3e-3 if updates < 2 else 3.0}
    lines = run(sft | {"checkpoint.best": "eval_loss", "checkpoint.every": 1, "checkpoint.keep": 1})
    assert column(lines, "eval_loss").argmin() == 2 and saved_steps(tmp_path / "run") == [2, 5]

    alone = {"model.source": f"{sft['run_dir']}@best", "run_dir": str(tmp_path / "alone"), "data.train": ""}
    (line,) = run(sft | alone | {"eval.only": True, "eval.batch_size": 6, "eval.steps": 1})
    assert line["eval_loss"] == pytest.approx(column(lines, "eval_loss")[2], abs=1e-5)
    assert not saved_steps(tmp_path / "alone")
    files = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert run(sft | {"eval.only": True}) == lines[-1:]
    assert files == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"checkpoint\.best was"):
        run(sft | {"train.steps": 6})
    with pytest.raises(UserError, match=r"has no step 3. Its steps are \[2, 5\]"):
        open_source(f"{sft['run_dir']}@3")


@pytest.mark.slow
def test_float16_finds_its_loss_scale(sft, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    sft |= {"train.batch_size": 14, "train.steps": 14, "checkpoint.last": True}
    plain = run(sft | {"run_dir": str(tmp_path / "plain")})
    sft |= {"model.dtype": "float16", "train.loss_scale": 2.0**16}
    run(sft | {"train.steps": 3})
    lines = run(sft)
    scales, good = column(lines, "loss_scale"), np.isfinite(column(lines, "gradient_norm"))
    assert scales[:5].tolist() == [2.0**power for power in range(16, 11, -1)] and (np.diff(scales) > 0).any()
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose(column(lines, name)[good], column(plain, name)[: good.sum()], rtol=1e-2)


def test_a_preset_takes_other_sizes():
    assert (
        open_preset("tiny", {"num_hidden_layers": 7, "rope_scaling": None, "attention_bias": True}).arch.num_layers == 7
    )
    with pytest.raises(UserError, match="Did you mean num_hidden_layers"):
        open_preset("tiny", {"num_hiden_layers": 7})


@pytest.mark.slow
def test_the_platform_is_the_one_asked_for(sft):
    flags = [f"--config.{key}={value}" for key, value in sft.items()]
    assert "cannot start the platform 'abacus'" in script("train.py", *flags, "--config.platform=abacus", fails=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.time_limit": "90"}, "such as 2h30m"),
        ({"optimizer.name": "sgd", "optimizer.arguments.momentun": "0.9"}, "Did you mean momentum"),
        ({"optimizer.name": "sgd", "optimizer.arguments.momentum": "abc"}, "sgd cannot use"),
        ({"optimizer.name": "rmsprop", "optimizer.momentum_dtype": "bfloat16"}, "no such setting"),
        ({"optimizer.final_rate": 1e-5}, "schedule that decays"),
        ({"optimizer.schedule": lambda updates: 1 / updates}, r"schedule\(0\) failed: ZeroDivisionError"),
        ({"train.freeze": "layers.7"}, "'layers.7' matches no weight"),
        ({"train.freeze": ".*"}, "no weight to train"),
        ({"eval.only": True}, "needs data.eval"),
        ({"checkpoint.best": "-acuracy"}, "Did you mean accuracy"),
        ({"log.profile": "5-2"}, "such as 10-12"),
        ({"log.shown": "los"}, "Did you mean loss"),
    ],
)
def test_a_mistake_is_named(sft, changes, message, stand_in_step):
    with pytest.raises(UserError, match=message):
        run(sft | changes)


@pytest.mark.slow
def test_a_bad_row_late_in_a_stream_loses_no_step(sft, tmp_path):
    good = "".join(f'{{"input_ids": {[n % 300 + 3] * 90}}}\n' for n in range(4000))
    (file := tmp_path / "rows.jsonl").write_text(good + '{"input_ids": [1, 2]]\n')
    sft |= {"data.train": str(file), "data.stream_bytes": 0, "train.steps": 0, "train.batch_size": 500}
    with pytest.raises(UserError, match=r"(?s)line 4001.*Step \d is saved"):
        run(sft | {"train.microbatch_tokens": 512})
    assert saved_steps(tmp_path / "run")
