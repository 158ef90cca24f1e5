"""Figures in bfloat16 against those in float32, on a model that has learnt its rows.

Such a model has large logits and small losses, so an error in a logit shows. The programs are compiled as for users,
because it is the compiler's optimizations that drop roundings.
"""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from tiny import load, run, their_logits, their_model
from tiny_tokenizer import write_tokenizer

import meshlm
from meshlm.layers.head import Head
from meshlm.layers.rounded import LowBitWeight
from meshlm.weights.sources import open_source
from meshlm.weights.tokenizer_files import find_tokenizer

pytestmark = pytest.mark.optimized
TEXTS = ["the sky is blue and green to ma na po", "What is to ma and the po", "green na na blue The sky is the ma"]


@pytest.fixture(scope="module")
def sequences(llama):
    tokenizer = find_tokenizer(open_source(str(llama)).repository)
    return [[0, *tokenizer.encode(text), 2] for text in TEXTS]


@pytest.fixture(scope="module")
def learnt(llama, sequences, tmp_path_factory):
    """A model that PyTorch has trained until it knows the texts by heart. Its weights need all of float32's bits."""
    model, longest = their_model(llama), max(map(len, sequences))
    labels = torch.tensor([each + [-100] * (longest - len(each)) for each in sequences])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder := tmp_path_factory.mktemp("learnt"))
    return write_tokenizer(folder)


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def held_out(settings, dtype):
    """The figures of an evaluation on the training data."""
    settings = settings | {"data.eval": settings["data.train"], "eval.only": True, "model.dtype": dtype}
    (line,) = run(settings | {"run_dir": f"{settings['run_dir']}-{dtype}"})
    return {name.removeprefix("eval_"): value for name, value in line.items()}


def by_place(completion_ids, **_):
    """A reward that does not depend on what was drawn."""
    return list(range(len(completion_ids)))


@pytest.fixture
def jobs(settings, llama, learnt, sequences, tmp_path):
    """The settings of a job for each objective, on the rows that the model has learnt.

    The rows are repeated, because the compiler keeps the roundings around a small product.
    """
    sequences, captions = sequences * 8, TEXTS * 8
    texts = write_lines(tmp_path / "texts.jsonl", [{"input_ids": each} for each in sequences])
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt_ids": each[:3]} for each in sequences])
    clips = write_lines(tmp_path / "clips.jsonl", [{"caption": text, "codes": [[1, 2, 3, 4]]} for text in captions])
    pairs = write_lines(
        tmp_path / "pairs.jsonl",
        [{"prompt_ids": each[:3], "chosen_ids": each[3:], "rejected_ids": each[:2:-1]} for each in sequences],
    )
    own = {
        "pretrain": {"data.train": texts, "data.max_length": len(sequences[0]), "objective.z_loss": 1e-4},
        "sft": {"data.train": texts},
        "dpo": {"data.train": pairs, "objective.reference": str(llama)},
        "orpo": {"data.train": pairs},
        "reward": {"data.train": pairs},
        "distill": {"data.train": texts, "objective.teacher": str(llama), "objective.alpha": 0.5},
        "grpo": {
            "data.train": prompts,
            "objective.reference": str(llama),
            "objective.rewards": [by_place],
            "objective.group_size": 2,
            "serve.step_tokens": 16,  # so that the engine compiles few sizes
            "sampling.max_tokens": 6,
            "sampling.temperature": 0.7,
        },
        "video": {"data.train": clips, "video.codes": 10, "video.frame_codes": 4},
    }
    common = settings | {"model.source": str(learnt), "train.batch_size": 24, "data.share_prefixes": False}
    return {name: common | {"objective.name": name} | changes for name, changes in own.items()}


@pytest.mark.parametrize(
    "objective",
    [
        "sft",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("pretrain", "dpo", "orpo", "reward", "distill")),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("grpo", "video")),
    ],
)
def test_held_out_figures_in_bfloat16_are_those_in_float32(jobs, objective):
    """bfloat16 has 8 bits, so a figure may be off by a few parts in 256. The accuracies count the same tokens."""
    narrow, wide = (held_out(jobs[objective], dtype) for dtype in ("bfloat16", "float32"))
    assert narrow.keys() == wide.keys()
    for name in wide:
        tolerance = {"abs": 1e-6} if "accuracy" in name else {"rel": 0.02, "abs": 1e-3}
        assert narrow[name] == pytest.approx(wide[name], **tolerance), name
    if objective == "sft":
        assert wide["accuracy"] > 0.85


@pytest.mark.slow
def test_a_model_that_is_its_own_reference_starts_without_rewards(jobs):
    """The policy has float32 weights and keeps values for its backward pass; the reference has and does neither."""
    settings = jobs["dpo"] | {"objective.reference": "", "model.dtype": "bfloat16", "train.steps": 1}
    first = run(settings)[0]
    assert first["reward_chosen"] == pytest.approx(0, abs=1e-5)
    assert first["reward_rejected"] == pytest.approx(0, abs=1e-5)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.fixture(scope="module")
def confident(llama):
    """A context in bfloat16, and the inputs of a head that gives each target a probability above 0.99."""
    model, _, context = load(llama, **{"model.dtype": "bfloat16", "model.head_chunk": 256})
    weight = np.random.default_rng(0).normal(size=(model.arch.vocab_size, 32)).astype(np.float32)
    weight *= 5 / np.linalg.norm(weight, axis=1, keepdims=True)
    token = np.arange(0, len(weight), 7)[None]
    return model.arch, context, weight, weight[token], np.arange(token.size)[None], token


def test_a_confident_heads_log_probs_and_gradients_are_exact_but_for_the_rounding_of_its_inputs(confident):
    arch, context, weight, hidden, slot, token = confident

    def total(weight, hidden):
        scores = Head(weight, None, arch).scores(hidden.astype(jnp.bfloat16), slot, token, context, ["correct"])
        return scores["log_prob"].sum(), scores

    gradients, scores = jax.jit(jax.grad(total, (0, 1), has_aux=True))(weight, hidden)
    rounded = [torch.tensor(each).bfloat16().double().requires_grad_() for each in (weight, hidden)]
    expected = (rounded[1] @ rounded[0].T).log_softmax(-1)[0, slot[0], token[0]]
    expected.sum().backward()
    assert expected.min() > math.log(0.99) and scores["correct"].all()
    np.testing.assert_allclose(scores["log_prob"][0], expected.detach(), atol=1e-5)
    for ours, theirs in zip(gradients, rounded, strict=True):
        assert np.linalg.norm(ours - theirs.grad.numpy()) < 0.02 * np.linalg.norm(theirs.grad)


def test_a_head_that_multiplies_in_few_bits_scores_targets_by_its_own_logits(confident):
    arch, context, weight, hidden, slot, token = confident
    head, hidden = Head(LowBitWeight(jnp.array(weight), "int4", "head"), None, arch), jnp.array(hidden, jnp.bfloat16)
    ours, logits = jax.jit(lambda x: (head.log_probs(x, slot, token, context), head.logits(x, context)))(hidden)
    np.testing.assert_allclose(ours, jax.nn.log_softmax(logits)[0, slot, token], atol=1e-5)


@pytest.mark.slow
def test_served_log_probs_in_bfloat16_are_those_of_transformers_in_float32(learnt, sequences):
    tokens = sequences[0]
    expected = jax.nn.log_softmax(their_logits(learnt, [tokens])[0])[np.arange(len(tokens) - 1), np.array(tokens[1:])]
    with meshlm.load(learnt, dtype="bfloat16") as model:
        (answer,) = model.complete(
            [tokens[:4]], temperature=0, max_tokens=len(tokens), logprobs=1, prompt_logprobs=True
        )
    assert answer.token_ids == tokens[4:]
    assert all(each.top[0] == (each.token, each.logprob) for each in answer.logprobs)
    served = np.array([each.logprob for each in answer.prompt_logprobs[1:] + answer.logprobs])
    assert served.max() <= 0
    np.testing.assert_allclose(served, expected, rtol=0.1, atol=1e-5)
