"""Scores whole sequences with a reward model: one forward pass over packed prefix trees, and no cache."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import hosts
from ..configs.base import Config
from ..errors import UserError
from ..inputs.examples import TokenSequence, at_end
from ..inputs.packing import PackedExamples, Packer, Rows
from ..inputs.tokenizer.chat_template import Message, common_length
from ..inputs.tokenizer.tokenizer import Tokenizer
from ..layers.attention import attend_in_rows
from ..layers.context import make_context
from ..layers.decoder import Decoder
from ..layers.parameters import Params, bind
from ..layers.weight_plan import WeightPlan
from ..runtime import compiler_options
from ..sharding import Layout, make_layout
from ..weights.reward_input import trained_with_template
from ..weights.selection import choose_formats, pruned_source
from ..weights.sources import ModelSource
from .engine.config import EngineConfig
from .prompts import encode_for_reward

_LEAST_TOKENS = 128  # a device's piece of a row is padded to this, or to a power of two above it
_ROW_TOKENS = 2048
_NOTHING = TokenSequence(np.zeros(0, np.int32), np.zeros(0, bool))


class RewardModel:
    """On a mesh over several hosts, all of them must make the same calls."""

    def __init__(
        self,
        config: EngineConfig,
        source: ModelSource,
        layout: Layout,
        key: str = "model.source",
        pipeline_rows: int = 0,
    ):
        if not source.arch.scores:
            raise UserError(
                f"{key}: {source.name} is no reward model. Give a run with objective.name=reward, or a model whose"
                " config.json names a …ForSequenceClassification class."
            )
        self._arch, self._layout, self._name = source.arch, layout, f"{key}: {source.name}"
        self.max_length, self.vocab_size = source.arch.max_positions, source.arch.vocab_size
        # Whether it reads text through its chat template, which is assumed of a model that does not say.
        self.templated = trained_with_template(source) is not False
        plain = dataclasses.replace(config.model, remat="none", offload=False)
        context, model = make_context(plain, source.arch, layout, pipeline_rows), Decoder(source.arch)
        self._turns, self._cuts = context.pipeline_rows, layout.shards("length")
        self._rows, self._row_tokens = layout.shards("rows") * self._turns, config.serve.step_tokens or _ROW_TOKENS

        formats = choose_formats(config.quant, source)
        lora = source.adapter.lora if source.adapter and formats else None  # rounding would undo a merge
        weight_plan = WeightPlan(
            lora, quantized={name: formats[name] for name in formats if not lora or name not in lora.whole}
        )
        like = weight_plan.like(model, layout, context.dtype, jnp.float32)
        self._params = (source.load_apart if lora else source.load)(like)

        def forward(params: Params, rows: Rows) -> jax.Array:
            """The score of every token, which costs next to nothing and leaves a batch one size to vary in."""
            bound = bind(model, weight_plan.assemble(params))
            attend = attend_in_rows(rows.position, rows.reach, source.arch, context, rows.place)
            return bound.reward(bound(rows.tokens, rows.position, rows.rope_length, attend, context).hidden)

        self._forward = jax.jit(forward, out_shardings=layout.sharding(), compiler_options=compiler_options(layout))

    def encode(self, tokenizer: Tokenizer, prompt: str | list[Message], completion: str) -> list[int]:
        """Returns the ids of an answer to a prompt, in the form that the model was trained on."""
        if not (self.templated and tokenizer.chat_template) and (text := as_plain_text(prompt)) is not None:
            prompt = text
        return encode_for_reward(tokenizer, prompt, completion, self.templated)

    def check(self, tokens: list[int]) -> None:
        if not 0 < len(tokens) <= self.max_length:
            raise UserError(f"{self._name} scores 1 to {self.max_length} tokens, and was given {len(tokens)}.")
        if stray := [token for token in (min(tokens), max(tokens)) if not 0 <= token < self.vocab_size]:
            raise UserError(f"{self._name} has the token ids 0 to {self.vocab_size - 1}, and was given {stray[0]}.")

    def score(self, sequences: list[list[int]]) -> np.ndarray:
        """Each sequence's reward, in float32. It is read at the last token, whichever that is."""
        for tokens in sequences:
            self.check(tokens)
        launched = [(self._launch(batch), batch, numbers) for batch, numbers in self._pack(sequences)]
        scores = np.zeros(len(sequences), np.float32)
        for values, batch, numbers in launched:
            for row, each in zip(batch.rows, hosts.fetch(values), strict=True):
                scores[numbers[row.target_sequence]] = each[row.slot_index[row.target_slot]]
        return scores

    def _pack(self, sequences: list[list[int]]) -> Iterator[tuple[PackedExamples, np.ndarray]]:
        """Microbatches, each with the places in `sequences` of its own. Sorting brings shared prompts into one row."""
        keys = [(self._arch.rope_length(len(tokens)), list(tokens)) for tokens in sequences]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        new = {number: len(sequences[number]) for number in order}  # the tokens that it adds to the one before
        for before, number in itertools.pairwise(order):
            if keys[before][0] == keys[number][0]:
                new[number] -= common_length(sequences[before], sequences[number])
        even = min(self._row_tokens, math.ceil(sum(new.values()) / self._rows))
        capacity = self._cuts * _padded(math.ceil(max([even, *map(len, sequences)]) / self._cuts))

        rows, used = list[list[int]](), 0
        for number in order:
            if not rows or used + new[number] > capacity or len(rows[-1]) == capacity:
                rows.append([])
                used = len(sequences[number]) - new[number]
            rows[-1].append(number)
            used += new[number]

        packer = Packer(self._rows, capacity, True, self._arch.rope_length, self._cuts, self._turns)
        for start in range(0, len(rows), self._rows):
            some = rows[start : start + self._rows]
            # The packer takes examples of equally many sequences, and keeps each in one row.
            numbers = np.array(list(itertools.zip_longest(*some, fillvalue=-1))).T
            examples = [
                tuple(_NOTHING if each < 0 else at_end(np.asarray(sequences[each], np.int32)) for each in row)
                for row in numbers
            ]
            yield from ((batch, numbers.ravel()) for batch in packer.pack(examples))

    def _launch(self, batch: PackedExamples) -> jax.Array:
        def place(array: np.ndarray) -> jax.Array:
            sharding = self._layout.sharding(array.shape, ("batch",))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        rows = batch.padded(batch.need._replace(tokens=_padded(batch.need.tokens)))
        inputs = rows._replace(slot_index=None, target_slot=None, target_token=None, target_sequence=None)
        return self._forward(self._params, jax.tree.map(place, inputs))


def load_reward_model(config: Config, source: ModelSource) -> RewardModel:
    """For `serve.py batch`, on this host's devices."""
    if config.serve.adapters or config.prune.format != "none" or config.quant.kv_cache != "none":
        raise UserError(f"{source.name} is a reward model, so leave out serve.adapters, prune.format, quant.kv_cache.")
    model = RewardModel(
        EngineConfig.of(config),
        pruned_source(config.prune, source),
        make_layout(config.mesh.to_dict(), jax.local_devices()),
        pipeline_rows=config.train.pipeline_rows,
    )
    if trained_with_template(source) is None:
        model.templated = config.data.chat_template
    elif model.templated and not config.data.chat_template:
        logging.getLogger(__name__).warning(
            "%s was trained with its chat template, so data.chat_template=false does not apply to it.", source.name
        )
    if source.arch.learned_positions and config.serve.max_length > model.max_length:
        raise UserError(f"serve.max_length must be at most {model.max_length}, the model's last position.")
    model.max_length = config.serve.max_length or model.max_length
    return model


def as_plain_text(prompt: Any) -> str | None:
    """Returns a user's message, after any system message, as training writes the two without a template.

    Any other prompt gives None. A longer conversation has no plain form, and takes the template in training too.
    """
    if not isinstance(prompt, list) or not all(isinstance(each, dict) for each in prompt):
        return None
    roles, texts = [each.get("role") for each in prompt], [each.get("content") for each in prompt]
    is_plain = roles in (["user"], ["system", "user"]) and all(isinstance(text, str) for text in texts)
    return "\n\n".join(texts) if is_plain else None


def _padded(tokens: int) -> int:
    return max(_LEAST_TOKENS, 1 << (tokens - 1).bit_length())
