"""A mixture of experts in training: its router's losses, other meshes, and the TPU's compiler."""

import json

import numpy as np
import pytest
import torch
from family_cases import write_case
from tiny import column, run, script, their_model

from meshlm.configs.loading import load_config
from meshlm.training.job import prepare

NAMES = ("loss", "balance_loss", "router_z_loss", "expert_load_max", "expert_load_min", "gradient_norm")


@pytest.fixture
def settings(settings, tmp_path):
    model = write_case(tmp_path / "model", "mixtral")
    return settings | {"model.source": str(model), "moe.balance_weight": 0.5, "moe.z_weight": 0.1, "train.steps": 2}


def test_router_losses_and_their_gradient_follow_the_formulas(settings):
    settings |= {"objective.name": "sft", "train.steps": 1}
    examples = prepare(load_config(overrides=settings)).loaders["data.train"].sampler.examples[:4]
    model, totals, load = their_model(settings["model.source"]), torch.zeros(3), torch.zeros(2, 4)
    for (sequence,) in examples:
        ids, trained = torch.tensor(sequence.tokens).long(), torch.tensor(sequence.trained[1:])
        output = model(ids[None, :-1], output_router_logits=True)
        logits = torch.stack(output.router_logits)
        choices = torch.nn.functional.one_hot(logits.topk(2).indices, 4).sum((1, 2))
        balance = 4 * (choices / choices.sum(-1, keepdim=True) * logits.softmax(-1).mean(1)).sum(-1).mean()
        loss = torch.nn.functional.cross_entropy(output.logits[0][trained], ids[1:][trained])
        totals = totals + trained.sum() * torch.stack([loss, balance, logits.logsumexp(-1).square().mean()])
        load += choices
    means = totals / sum(sequence.trained.sum() for (sequence,) in examples)
    (means @ torch.tensor([1, 0.5, 0.1])).backward()
    norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
    load /= load.mean()
    (line,) = run(settings)
    np.testing.assert_allclose(
        [line[name] for name in NAMES], [*means.tolist(), load.max(), load.min(), norm], rtol=1e-4
    )


@pytest.mark.slow
def test_a_mixture_trains_alike_on_any_machine(settings):
    plain = run(settings)
    changes = {"mesh.tensor": 2, "data.share_prefixes": False, "train.microbatch_tokens": 16, "data.max_length": 64}
    other = run(settings | changes | {"run_dir": settings["run_dir"] + "2"}, devices=4)
    for name in NAMES:
        np.testing.assert_allclose(column(other, name), column(plain, name), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.exhaustive
@pytest.mark.tpu_compiler
def test_mixtral_compiles_for_a_slice_with_a_sparse_grouped_matmul(tmp_path):
    settings = ["--config=mixtral_sft", f"--config.run_dir={tmp_path}"]
    script("train.py", *settings, "--plan=v5p-32", XLA_FLAGS=f"--xla_dump_to={tmp_path / 'dump'}", HF_HUB_OFFLINE="1")
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["fits"] and not plan["gathers_all_layers"] and not plan["involuntary_rematerialization"]
    assert "ragged-all-to-all" in plan["collectives"]
    (program,) = (tmp_path / "dump").glob("*jit_accumulate*.after_optimizations.txt")
    calls = [line for line in program.read_text().splitlines() if 'custom_call_target="tpu_custom_call"' in line]
    # There are three products, and each has two gradients.
    assert sum("gmm" in call.partition("backend_config")[0] for call in calls) >= 9
