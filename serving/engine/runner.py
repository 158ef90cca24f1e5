"""Holds the weights, the cache and the sampler's state, and sends the scheduler's chunks to the device."""

import bisect
import functools

import jax
import jax.numpy as jnp
import numpy as np

from ...layers.parameters import Params
from .programs import Programs
from .request import Sampling
from .sampler import Drawn, slot_of
from .scheduler import Chunk
from .weights import EngineWeights


class Runner:
    def __init__(self, programs: Programs, weights: EngineWeights, like: Params, max_length: int):
        self._programs, self._like, self._max_length = programs, like, max_length
        self._put = functools.partial(jax.device_put, device=programs.context.layout.sharding())
        self._quantized = bool(weights.formats)
        self.load(weights)
        cache = programs.cache_like
        self._cache = jnp.zeros(cache.shape, cache.dtype, device=cache.sharding)
        self._spare = programs.limits.sequences  # the slot that padding uses
        self._idle = slot_of(Sampling(temperature=0), [], 0, max_length)
        self._slots = self._put(jax.tree.map(lambda one: np.stack([one] * (self._spare + 1)), self._idle))

    def load(self, weights: EngineWeights | None) -> None:
        """Lets go of the weights that it holds, and takes these."""
        self._ends: Params = {}
        self._groups: list[tuple[list[Params], jax.Array, bool]] = []
        if weights is None:
            return
        like, arch, context = self._like, self._programs.model.arch, self._programs.context
        load_weights = functools.partial(weights.load, layout=context.layout, dtype=context.dtype)
        self._ends = load_weights({name: each for name, each in like.items() if not name.startswith("blocks.")})

        def load(layers: range) -> Params:
            number, run = next((number, run) for number, run in enumerate(arch.runs) if layers.start in run)
            prefix = f"blocks.{number}."
            wanted = {name: each for name, each in like.items() if name.startswith(prefix)}
            params = load_weights(wanted, layers=range(layers.start - run.start, layers.stop - run.start))
            params = _without_first_axis(params) if self._programs.apart else params
            return {name.removeprefix(prefix): value for name, value in params.items()}

        for group in self._programs.groups:
            first = group[0].start
            self._groups.append(
                ([load(each) for each in group], self._put(np.int32(first)), not arch.experts_in(first))
            )

    def launch(self, chunks: list[Chunk]) -> list[tuple[int, Drawn]]:
        """Starts a step and does not wait. Its results, for each chunk's scores and then samples, come in batches."""
        (x, rows), buckets = self._run(chunks), self._programs.row_buckets
        batches = [rows[start : start + buckets[-1]] for start in range(0, len(rows), buckets[-1])]
        return [(len(batch), self._draw(x, batch, _bucket(buckets, len(batch)))) for batch in batches]

    def code_logits(self, chunks: list[Chunk]) -> list[np.ndarray]:
        """Runs a step, and in place of its samples gives the vision head's logits for them."""
        x, rows = self._run(chunks)
        indices = np.array([row[0] for row in rows], np.int32)
        return list(np.asarray(self._programs.code_logits(self._ends, x, indices))) if rows else []

    def _run(self, chunks: list[Chunk]) -> tuple[jax.Array, list[tuple[int, ...]]]:
        """The last layer's output, and for each token that predicts: index, slot, position, given token and adapter."""
        programs = self._programs
        count = _bucket(programs.token_buckets, sum(len(chunk.tokens) for chunk in chunks))
        packed = self._empty_step(count)
        per_token, starts, lengths, table = programs.split(packed, count)
        rows: list[tuple[int, ...]] = []
        at = 0
        for number, chunk in enumerate(chunks):
            sequence, end = chunk.sequence, at + len(chunk.tokens)
            if chunk.admitted:
                values = slot_of(sequence.sampling, sequence.tokens, sequence.prompt_length, self._max_length)
                self._slots = programs.admit(self._slots, np.int32(sequence.slot), values)
            lengths[number], starts[number + 1 :] = chunk.start + len(chunk.tokens), end
            table[number, : len(sequence.pages)] = sequence.pages
            per_token[:2, at:end] = chunk.tokens, range(chunk.start, lengths[number])
            per_token[2:, at:end] = [sequence.rope_length], [sequence.slot], [sequence.adapter]
            given = [(p, sequence.tokens[p + 1]) for p in chunk.scores] + [(p, -1) for p in chunk.samples]
            rows += [(at + p - chunk.start, sequence.slot, p, token, sequence.adapter) for p, token in given]
            at = end
        return self._forward(packed, count), rows

    def warm_up(self) -> None:
        programs = self._programs
        self._slots = programs.admit(self._slots, np.int32(self._spare), self._idle)
        for count in programs.token_buckets:
            x = self._forward(self._empty_step(count), count)
            for size in programs.row_buckets:
                jax.block_until_ready(self._draw(x, [], size))

    def _empty_step(self, count: int) -> np.ndarray:
        return np.zeros(self._programs.packed_size(count, self._max_length), np.int32)

    def _forward(self, packed: np.ndarray, count: int) -> jax.Array:
        x, step = self._programs.begin(self._ends, self._slots.history, packed, count)
        layers = self._programs.layers_for(count, self._quantized)
        for stacks, first, dense in self._groups:
            self._cache, x = layers(self._cache, stacks, first, x, step, dense)
        return x

    def _draw(self, x: jax.Array, rows: list[tuple[int, ...]], size: int) -> Drawn:
        padded = np.array(rows + [(0, self._spare, 0, 0, 0)] * (size - len(rows)), np.int32).T
        self._slots, drawn = self._programs.draw(self._slots, self._ends, *self._programs.pick(x, padded))
        return drawn


@jax.jit
def _without_first_axis(params: Params) -> Params:
    return jax.tree.map(lambda each: each[0], params)


def _bucket(buckets: list[int], size: int) -> int:
    return buckets[bisect.bisect_left(buckets, size)]
