import collections
import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from tiny import VOCAB_SIZE, their_logits, their_model, write_model

from meshlm.configs.loading import load_config
from meshlm.errors import UserError
from meshlm.serving.engine.request import BadRequest, Sampling, complete
from meshlm.serving.torch_backend import load_torch_backend

PROMPT = [5, 60, 70, 300, 9]


def load(source, **overrides):
    return load_torch_backend(load_config(overrides={"model.source": str(source), **overrides}))


def one(backend, prompt=PROMPT, **fields):
    sampling = Sampling(**{"max_tokens": 12, "temperature": 0, "ignore_eos": True} | fields)
    return next(complete(backend, [(prompt, sampling)]))[1]


def generate(source, **options):
    tokens = their_model(source).generate(torch.tensor([PROMPT]), max_new_tokens=12, eos_token_id=None, **options)
    return tokens[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def backend(llama):
    return load(llama)


@pytest.mark.parametrize("model_type", ["gpt_neox", "mamba"])
def test_architectures_that_the_engine_lacks_give_transformers_tokens(model_type, tmp_path):
    source = write_model(tmp_path, model_type)
    backend, read = load(source), []
    backend._model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    assert one(backend).token_ids == generate(source)
    assert read == [len(PROMPT)] + [1] * 11  # the cache holds the rest


def test_logprobs_are_the_models_own_whatever_the_sampling(backend, llama):
    result = one(backend, temperature=2.0, seed=0, logit_bias={9: 3.0}, logprobs=2, prompt_logprobs=True)
    tokens = PROMPT + result.token_ids
    expected = torch.tensor(their_logits(llama, [tokens])[0, :-1]).log_softmax(-1)
    first, *entries = result.prompt_logprobs + result.logprobs
    assert first is None and [each.token for each in entries] == tokens[1:]
    np.testing.assert_allclose([each.logprob for each in entries], expected[range(16), tokens[1:]], atol=1e-4)
    assert [[token for token, _ in each.top] for each in entries] == expected.topk(2).indices.tolist()


def test_bias_and_penalties_change_the_choice(backend, llama):
    assert one(backend, repetition_penalty=0.3).token_ids == generate(llama, repetition_penalty=0.3) != generate(llama)
    tokens = one(backend, logit_bias={9: 5.0, 10: 5.0}, presence_penalty=0.7, frequency_penalty=0.9).token_ids
    logits = their_logits(llama, [PROMPT + tokens])[0, len(PROMPT) - 1 :]
    logits[:, [9, 10]] += 5
    for index, token in enumerate(tokens):
        counts = np.bincount(np.array(tokens[:index], int), minlength=VOCAB_SIZE)
        assert token == np.argmax(logits[index] - 0.7 * (counts > 0) - 0.9 * counts)


@pytest.mark.parametrize(
    "field, warper",
    [
        ({"top_k": 3}, transformers.TopKLogitsWarper(3)),
        ({"top_p": 0.4}, transformers.TopPLogitsWarper(0.4)),
        ({"min_p": 0.4}, transformers.MinPLogitsWarper(0.4)),
    ],
)
def test_draws_follow_the_filtered_distribution(backend, llama, field, warper):
    chances = warper(None, torch.tensor(their_logits(llama, [PROMPT])[:, -1]) / 0.6).softmax(-1)[0]
    draws = [one(backend, max_tokens=1, temperature=0.6, seed=seed, **field).token_ids[0] for seed in range(120)]
    assert set(draws) == set(chances.nonzero()[:, 0].tolist())
    assert all(abs(count / 120 - chances[token]) < 0.12 for token, count in collections.Counter(draws).items())


def test_a_seeded_request_is_the_same_in_any_company(backend):
    requests = [(PROMPT, Sampling(max_tokens=6, seed=seed, ignore_eos=True)) for seed in [*range(10), 2**32]]
    together = {number: update.token_ids for number, update in complete(backend, requests)}
    assert together[9] == one(backend, max_tokens=6, temperature=1.0, seed=9).token_ids
    assert len(set(map(tuple, together.values()))) == 11


def test_every_eos_stops_and_padding_ids_are_never_sampled(tmp_path):
    source = write_model(tmp_path, vocab_size=2 * VOCAB_SIZE, eos_token_id=[2, 7])
    backend = load(source, **{"serve.max_length": 40})
    assert one(backend, logit_bias={7: 100}, ignore_eos=False).finish_reason == "stop"
    result = one(backend, max_tokens=None, temperature=50.0, seed=0)
    assert len(result.token_ids) == 35 and result.finish_reason == "length" and max(result.token_ids) < VOCAB_SIZE
    with pytest.raises(BadRequest, match="41 tokens"):
        one(backend, [5] * 41)


def test_an_aborted_request_gets_no_more(backend):
    id = backend.add(PROMPT, Sampling(ignore_eos=True))
    backend.step()
    backend.abort(id)
    assert not backend.busy and backend.step() == []


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"meshlm_format": 1}, "--to=hf"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "is not run"),
        ({"num_hidden_layers": 3}, "lacks 9 of its model's weights"),
    ],
)
def test_folders_that_cannot_be_served_are_refused(llama, tmp_path, fields, message):
    file = shutil.copytree(llama, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    with pytest.raises(UserError, match=message):
        load(file.parent)


def test_without_torch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "meshlm.serving.torch_backend")
    with pytest.raises(UserError, match="pip install torch"):
        __import__("meshlm.serving.torch_backend")
