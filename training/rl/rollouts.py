"""A step's prompts, completed by the engine on the weights that are being trained."""

import collections
import dataclasses
import logging
import math
import re
import time
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh

from ... import hosts
from ...chips import GPUS_PER_HOST
from ...inputs.examples import Example, TokenSequence, completed
from ...inputs.tokenizer.tokenizer import Tokenizer
from ...layers.parameters import Params
from ...serving.engine.config import EngineConfig
from ...serving.engine.engine import Engine
from ...serving.engine.live_weights import LiveWeights
from ...serving.engine.programs import cache_like
from ...serving.engine.request import Update, complete, default_sampling
from ...serving.engine.sizing import CPU_CACHE_BYTES, held_as
from ...sharding import abstract_layout, bytes_per_device
from ...weights.sources import ModelSource
from ..batches import Batch, Collator
from ..data_loader import as_data_error
from ..means import Mean, Means
from ..program import Program
from .rewards import Completion, Rewards

log = logging.getLogger(__name__)
_MOST_SEQUENCES = 256  # that an engine runs at a time, unless serve.max_sequences says
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_OPEN_REASONING = re.compile(r"<think>\s*\Z")
_PREFIX_TOKENS = 16  # at the end of a prompt, in which such an opening is looked for


class Size(NamedTuple):
    tensor: int  # the devices of each host's engine
    sequences: int
    bytes: dict[str, int]  # per device


class Rollout(NamedTuple):
    examples: list[Example]  # group after group
    means: Means
    samples: list[dict[str, Any]]  # for the log: the first of each group, then the second, and so on


def size_rollouts(config: EngineConfig, program: Program) -> Size:
    """By default the cache holds as many sequences of `data.max_length` as run at a time."""
    mesh, model, serve = program.layout.mesh, program.policy.model, config.serve
    if isinstance(mesh, AbstractMesh):
        local = min(mesh.size, GPUS_PER_HOST)
    else:
        local = math.gcd(*collections.Counter(device.process_index for device in mesh.devices.flat).values())
    tensor = math.gcd(local, model.arch.num_kv_heads)
    layout = abstract_layout({"tensor": tensor}, tensor, program.layout.platform, program.layout.architecture)
    context, weights, dtype = held_as(config, model.arch, layout, program.policy.weight_plan.quantized)
    prompts = math.ceil(program.batch_format.batch_size // program.objective.group * local / mesh.size)
    most = min(_MOST_SEQUENCES, serve.step_tokens or _MOST_SEQUENCES)  # each sequence needs a token of the step
    sequences = serve.max_sequences or min(prompts * program.objective.group, most)
    page = bytes_per_device(cache_like(model, context, 1, serve.page_size, dtype))
    pages = math.ceil(program.batch_format.max_length / serve.page_size)
    cache = page * (1 + sequences * pages)
    if program.layout.on_cpu:
        cache = min(cache, max(CPU_CACHE_BYTES, page * (1 + pages)))
    held = {"engine's weights": bytes_per_device(weights), "engine's cache": serve.cache_bytes or cache}
    return Size(tensor, sequences, held)


class Rollouts:
    """The hosts deal the prompts out, and then tell each other what their engines wrote."""

    def __init__(
        self,
        config: EngineConfig,
        source: ModelSource,
        tokenizer: Tokenizer,
        program: Program,
        rewards: Rewards | None,
        seed: int,
        masks_truncated: bool,
    ):
        size, serve = size_rollouts(config, program), config.serve
        if serve.max_length or serve.adapters or serve.backend != "jax":
            log.warning(
                "Rollouts go by data.max_length, and do not use serve.max_length, serve.adapters or serve.backend."
            )
        self._warned: set[str] = set()
        serve = dataclasses.replace(
            serve,
            max_length=program.batch_format.max_length,
            max_sequences=size.sequences,
            cache_bytes=size.bytes["engine's cache"],
        )
        self._config = dataclasses.replace(config, serve=serve)
        self._seed, self._masks_truncated = seed, masks_truncated
        self._source, self._tokenizer, self._group, self._rewards = source, tokenizer, program.objective.group, rewards
        self._weights = LiveWeights(source.arch, program.policy.weight_plan, program.layout, size.tensor)
        self.engine: Engine | None = None  # made at the first rollout

    def complete_batch(
        self, batch: Batch, collator: Collator, params: Params, step: int, held_out: bool = False
    ) -> Batch:
        """Completes the batch's prompts with the weights `params`, and returns the batch with them as microbatches."""
        with as_data_error():
            rollout = self([prompt for (prompt,) in batch.prompts], params, (int(held_out), step))
            batch = collator(batch, rollout.examples, step)
        return dataclasses.replace(batch, rollout_means=rollout.means, completions=rollout.samples)

    def __call__(self, prompts: list[TokenSequence], params: Params, number: tuple[int, ...]) -> Rollout:
        """The draws depend on the run's seed, on `number` and on each completion's place, and not on the machine."""
        began = time.perf_counter()
        repeated = [prompt for prompt in prompts for _ in range(self._group)]
        seeds = np.random.default_rng([self._seed, *number]).integers(2**63, size=len(repeated)).tolist()
        own = [at for at in range(len(repeated)) if at // self._group % hosts.count() == hosts.index()]
        written = self._generate([(repeated[at].tokens[:-1].tolist(), seeds[at]) for at in own], params)
        results = dict(each for part in hosts.gather(list(zip(own, written, strict=True))) for each in part)
        completions = [
            Completion(prompt.origin, *results[at])._replace(
                prefix=open_reasoning(self._tokenizer, prompt.tokens[:-1].tolist())
            )
            for at, prompt in enumerate(repeated)
            if prompt.origin
        ]

        totals, parts = self._rewards(completions, own) if self._rewards else (np.zeros(len(completions)), {})
        values: dict[str, Any] = {
            "completion_length": [len(each.ids) for each in completions],
            "truncated": [each.truncated for each in completions],
        }
        if self._rewards:
            groups = np.ma.masked_invalid(totals.reshape(-1, self._group))
            values = {
                "reward": groups.compressed(),
                "reward_std": groups.std(1, ddof=1).compressed(),
                "equal_groups": groups.ptp(1).compressed() == 0,
                **values,
            }
            values |= {f"reward_{name}": each[~np.isnan(each)] for name, each in parts.items()}
        self._warn_of_waste(values)
        values["rollout_seconds"] = [time.perf_counter() - began]
        samples = [
            {"prompt": each.origin.prompt, "completion": each.text, "truncated": each.truncated}
            | ({"reward": None if np.isnan(totals[at]) else totals[at]} if self._rewards else {})
            for at, each in sorted(enumerate(completions), key=lambda item: item[0] % self._group)
        ]
        examples = [
            completed(prompt, each.ids, reward, each.truncated)
            for prompt, each, reward in zip(repeated, completions, totals, strict=True)
        ]
        return Rollout(examples, {name: Mean(np.sum(each), len(each)) for name, each in values.items()}, samples)

    def _warn_of_waste(self, values: dict[str, Any]) -> None:
        problems = [
            f"No row of this step has a {name}, so it is logged as 0." for name in values if not len(values[name])
        ]
        if self._masks_truncated and all(values["truncated"]):
            problems.append("Every completion of this step was cut off and is masked. Raise sampling.max_tokens.")
        for problem in sorted(set(problems) - self._warned):
            log.warning("%s", problem)
        self._warned.update(problems)

    def _generate(self, requests: list[tuple[list[int], int]], params: Params) -> list[tuple[list[int], str, bool]]:
        self._weights.follow(params)
        if self.engine is None:
            self.engine = Engine(self._config, self._source, self._tokenizer, self._weights.layout, self._weights)
        else:
            self.engine.set_weights(self._weights)
        self._weights.follow({})
        sampling = default_sampling(self._config.sampling)
        seeded = [(prompt, sampling.updated({"seed": seed})) for prompt, seed in requests]
        done = dict(complete(self.engine, seeded, len(seeded) or 1))
        self.engine.set_weights(None)
        return [
            (each.token_ids, text_with_tags(self._tokenizer, each), each.finish_reason == "length")
            for _, each in sorted(done.items())
        ]


def open_reasoning(tokenizer: Tokenizer, prompt: list[int]) -> str:
    """Returns the `<think>` and the spaces that a prompt ends with, as under DeepSeek-R1's template, or else ""."""
    opening = _OPEN_REASONING.search(tokenizer.decode(prompt[-_PREFIX_TOKENS:]))
    return opening[0] if opening else ""


def text_with_tags(tokenizer: Tokenizer, completion: Update) -> str:
    """Returns a completion's text. The engine leaves out special tokens, but rewards must see tags that are such."""
    ids = completion.token_ids[:-1] if completion.finish_reason == "stop" else completion.token_ids
    special = {token for token in set(ids) if not tokenizer.decode([token], skip_special_tokens=True)}
    tags = {token for token in special if tokenizer.decode([token]) in _TAGS}
    if not tags:
        return completion.text
    hidden = {token for token in special - tags if tokenizer.decode([token])}  # a bare space may decode to nothing
    return tokenizer.decode([token for token in ids if token not in hidden])
