"""Features in combination: each pair of values is in some job, which trains or is refused at the start with its reason.

Four families that differ in structure stand for the rest. ALL_FAMILIES=1 takes every one.
"""

import itertools
import json
import os
import random

import jax
import numpy as np
import pytest
from family_cases import CASES, write_case
from tiny import column, write_model

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.training.job import prepare
from meshlm.training.run import train
from meshlm.weights.sources import open_source

FACTORS = {
    "family": list(CASES) if os.environ.get("ALL_FAMILIES") else ["gemma3", "qwen2-moe", "falcon-rw", "gpt2"],
    "objective": ["pretrain", "sft", "dpo", "orpo", "reward", "distill", "grpo", "video"],
    "lora": [0, 2],
    "quant": ["none", "weights=nf4", "train_bits=int8"],
    "mesh": ["data", "fsdp", "expert", "tensor", "context", "stage"],
}
OBJECTIVES = {
    "grpo": {
        "objective.group_size": 2,
        "objective.rewards": [lambda completion_ids: [ids[0] for ids in completion_ids]],
    },
    "video": {"video.codes": 8, "video.frame_codes": 2},
}


def refusal(job):
    return "holds weights that cannot train" if job["quant"] == "weights=nf4" and not job["lora"] else None


def covering():
    """Greedily, from a seeded order. A refused job shows nothing of its other pairs, so it covers only its own."""
    every = [dict(zip(FACTORS, values, strict=True)) for values in itertools.product(*FACTORS.values())]
    random.Random(0).shuffle(every)
    pairs = [
        {(("lora", 0), ("quant", job["quant"]))} if refusal(job) else set(itertools.combinations(job.items(), 2))
        for job in every
    ]
    left = set().union(*pairs)
    while left:
        best = max(range(len(every)), key=lambda number: len(pairs[number] & left))
        left -= pairs[best]
        yield every[best]


def cases():
    """CI runs the refusal and one job of each objective, and in these, every mesh."""
    in_ci = set(zip(FACTORS["objective"], itertools.cycle(FACTORS["mesh"])))
    for job in covering():
        pair = job["objective"], job["mesh"]
        yield pytest.param(job, marks=() if refusal(job) or pair in in_ci else pytest.mark.exhaustive)


@pytest.mark.slow
@pytest.mark.parametrize("job", list(cases()), ids=lambda job: "-".join(map(str, job.values())))
def test_a_combination_trains_or_is_refused(job, settings, tmp_path):
    settings |= {"model.source": str(write_case(tmp_path / "model", job["family"])), "lora.rank": job["lora"]}
    arch = open_source(settings["model.source"]).arch
    size = {"stage": max(map(len, arch.layer_stacks)), "expert": arch.experts.count if arch.experts else 2}.get(
        job["mesh"], 2
    )
    settings |= {
        "objective.name": job["objective"],
        f"mesh.{job['mesh']}": size,
        **OBJECTIVES.get(job["objective"], {}),
    }
    settings |= {"train.steps": 2, "train.batch_size": 2, "data.max_length": 64, "quant.block": 8}
    settings |= {"sampling.max_tokens": 3, "serve.step_tokens": 4, "serve.max_sequences": 4}
    settings |= dict([f"quant.{job['quant']}".split("=")] if job["quant"] != "none" else [])
    if job["objective"] == "distill":
        settings["objective.teacher"] = str(write_model(tmp_path / "teacher", num_hidden_layers=size))
    if job["objective"] == "video":
        rows = [{"caption": "blue", "codes": [[n, 1], [2, n]]} for n in range(4)]
        (tmp_path / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings["data.train"] = str(tmp_path / "clips.jsonl")
    if reason := refusal(job):
        with pytest.raises(UserError, match=reason):
            prepare(load_config(overrides=settings), jax.devices()[:size])
        return
    lines = train(prepare(load_config(overrides=settings), jax.devices()[:size]))
    assert np.isfinite(column(lines)).all() and (column(lines, "gradient_norm") > 0).all() and len(lines) == 2
