"""The losses of whole runs: against TRL, and against each other where only the machine's settings differ."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import SMOL, column, our_logits, random_tokens, run, their_logits, write_model, write_rows

from meshlm.configs.loading import load_config
from meshlm.configs.presets import PRESETS
from meshlm.end_to_end.benchmarks.trl_peer import train_with_trl
from meshlm.inputs.shapes import full_shape
from meshlm.layers.decoder import Decoder
from meshlm.layers.parameters import specs
from meshlm.sharding import bytes_per_device
from meshlm.training.job import prepare
from meshlm.training.objective import Scores, make_objective
from meshlm.weights.export import export_hf
from meshlm.weights.sources import open_source

AGAINST_TRL = {
    "sigmoid": {"optimizer.schedule": "cosine", "optimizer.warmup_steps": 2, "optimizer.weight_decay": 5.0},
    "ipo": {"objective.loss": "ipo", "objective.beta": 0.5, "optimizer.schedule": "linear"},
    "hinge": {"objective.loss": "hinge", "optimizer.b1": 0.5, "optimizer.b2": 0.9, "optimizer.eps": 1e-3},
    "sft": {"objective.name": "sft", "optimizer.learning_rate": 3e-3, "optimizer.clip_norm": 0.0},
    "sft on all tokens, cut": {"objective.name": "sft", "data.train_on": "all", "data.max_length": 40},
}


@pytest.mark.parametrize("case", AGAINST_TRL)
@pytest.mark.quick_cases(2)
def test_losses_and_trained_weights_equal_trls(settings, tmp_path, case):
    settings |= {"train.steps": 6, "checkpoint.last": True} | AGAINST_TRL[case]  # step 4 is the epoch's short batch
    if settings["objective.name"] == "sft":
        settings["data.train"] = str(write_rows(tmp_path / "rows.jsonl", paired=False))
    ours = run(settings)
    theirs, trained = train_with_trl(load_config(overrides=settings), tmp_path / "trl")
    np.testing.assert_allclose(column(ours), column(theirs), atol=1e-4)
    np.testing.assert_allclose(column(ours, "gradient_norm"), column(theirs, "grad_norm"), rtol=1e-3)
    np.testing.assert_allclose(column(ours, "learning_rate"), column(theirs, "learning_rate"), rtol=1e-5)

    tokens = random_tokens()
    export_hf(open_source(settings["run_dir"]), None, tmp_path / "export", "auto", 10**9)
    logits = our_logits(settings["run_dir"], tokens)
    np.testing.assert_allclose(their_logits(tmp_path / "export", tokens), logits, atol=1e-4)
    np.testing.assert_allclose(their_logits(trained, tokens), logits, atol=2e-3)
    assert np.abs(their_logits(settings["model.source"], tokens) - logits).max() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "sft"])
@pytest.mark.optimized
def test_losses_equal_trls_on_real_weights(settings, tmp_path, objective):
    rows = write_rows(tmp_path / "rows.jsonl", paired=objective == "dpo", count=4)
    settings |= {"model.source": SMOL, "data.train": str(rows), "objective.name": objective}
    settings |= {"optimizer.learning_rate": 5e-6, "train.batch_size": 2}
    theirs, _ = train_with_trl(load_config(overrides=settings), tmp_path / "trl")
    np.testing.assert_allclose(column(run(settings)), column(theirs), atol=1e-3)


MACHINES = {
    "no sharing, no remat": (1, {"data.share_prefixes": False, "model.remat": "none", "train.shapes": 2}),
    "small microbatches": (1, {"train.microbatch_tokens": 16, "data.max_length": 64, "model.head_chunk": 128}),
    "reference attention": (1, {"model.attention": "reference", "model.remat": "full"}),
    "flash attention": (1, {"model.attention": "flash", "model.remat": "keep_attention"}),
    "fsdp": (4, {"model.block_q": 16, "model.block_k": 8}),
    "fsdp and tensor, pairs over rows": (4, {"mesh.tensor": 2, "train.microbatch_tokens": 16, "data.max_length": 64}),
    "data and fsdp, precomputed": (4, {"mesh.data": 2, "objective.precompute_reference": True}),
}
_plain = {}


@pytest.mark.parametrize(
    ("objective", "machine"),
    [*(("dpo", name) for name in MACHINES), ("sft", "small microbatches"), ("sft", "fsdp")],
)
@pytest.mark.quick_cases(2)
def test_the_result_does_not_depend_on_the_machine(settings, tmp_path, objective, machine):
    settings |= {"objective.name": objective, "data.shuffle": True, "train.batch_size": 6}
    if objective not in _plain:
        _plain[objective] = run(settings | {"run_dir": str(tmp_path / "plain")})
    devices, changes = MACHINES[machine]
    lines = run(settings | changes, devices)
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose(column(lines, name), column(_plain[objective], name), rtol=1e-4)
    if objective == "dpo":
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_another_reference_gives_trls_losses(settings, tmp_path):
    settings["objective.reference"] = str(write_model(tmp_path / "other", seed=1, num_hidden_layers=1))
    theirs, _ = train_with_trl(load_config(overrides=settings), tmp_path / "trl")
    np.testing.assert_allclose(column(run(settings)), column(theirs), atol=1e-4)


def test_label_smoothing_follows_its_formula():
    config = load_config(overrides={"objective.name": "dpo", "objective.label_smoothing": 0.2, "objective.beta": 0.5})
    scores = Scores(jnp.array([[-1.0, -6.0]]), jnp.ones((1, 2)), jnp.array([[-2.0, -3.0]]), jnp.ones(1))
    agree = 1 / (1 + math.exp(-0.5 * 4))
    loss = make_objective(config).compute(scores)["loss"]
    assert loss.total == pytest.approx(-0.8 * math.log(agree) - 0.2 * math.log(1 - agree))


def test_master_weights_move_at_a_low_rate_in_bfloat16(settings):
    settings |= {"model.dtype": "bfloat16", "optimizer.learning_rate": 1e-6, "checkpoint.last": True}
    name = "blocks.0.mlp.up.weight"
    weights = [open_source(settings["model.source"]).weights.read(name, (), np.float32)]
    for steps in (1, 2):  # the second resumes
        lines = run(settings | {"train.steps": steps})
        weights.append(open_source(settings["run_dir"]).weights.read(name, (), np.float32))
        assert 1e-7 < np.median(np.abs(weights[-1] - weights[-2])) < 2e-6
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)


def test_sgd_moves_the_weights_by_the_clipped_gradient(settings):
    run(
        settings
        | {
            "optimizer.name": "sgd",
            "optimizer.learning_rate": 0.5,
            "optimizer.clip_norm": 0.1,
            "train.steps": 1,
            "checkpoint.last": True,
        }
    )
    before, after = (open_source(settings[key]) for key in ("model.source", "run_dir"))
    moves = [
        after.weights.read(name, (), np.float32) - before.weights.read(name, (), np.float32)
        for name in specs(Decoder(before.arch))
    ]
    assert math.sqrt(sum(np.sum(move**2) for move in moves)) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.slow
def test_a_preset_trains_from_scratch_by_its_seed(settings, llama, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "tiny", open_source(str(llama)).config)
    settings |= {"model.source": "", "model.preset": "tiny", "tokenizer.source": str(llama), "objective.name": "sft"}
    settings |= {"optimizer.learning_rate": 1e-2, "model.param_dtype": "bfloat16", "checkpoint.last": True}
    first, second = (column(run(settings | {"seed": seed, "run_dir": str(tmp_path / str(seed))})) for seed in (0, 1))
    assert first[0] == pytest.approx(math.log(384), abs=0.1) and first[-1] < first[0] - 0.3
    assert first[0] != second[0]
    assert open_source(str(tmp_path / "0")).weights.dtype("embed.weight") == jnp.bfloat16


@pytest.mark.slow
def test_remat_policies_save_less_and_less_and_accumulating_copies_no_weights(settings, tmp_path):
    def temporaries(remat, tokens, **changes):
        program = prepare(load_config(overrides=settings | changes | {"model.remat": remat}), jax.devices()[:1]).program
        batch = program.batch_format.abstract_microbatch(full_shape(tokens, 16))
        size = (
            program.accumulate.lower(*program.accumulate_arguments(batch))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )
        return size / bytes_per_device(program.abstract_state.params)

    model = write_model(tmp_path / "deep", num_hidden_layers=24, hidden_size=64, intermediate_size=128)
    settings |= {"model.source": str(model), "objective.name": "sft"}
    sizes = [temporaries(remat, 512) for remat in ("none", "minimal", "keep_attention", "full")]
    assert sizes == sorted(set(sizes), reverse=True)
    assert temporaries("full", 16) < 0.5
