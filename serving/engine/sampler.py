"""Sampling on the device. Each running request keeps its settings and its tokens in a slot there.

Options are data, so none of them compiles anything, and each costly stage is skipped when no row of the step needs it.
A draw depends on the request's seed and the token's position, and on nothing else.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .request import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Sampling

_GREEDY_BELOW = 1e-5
_BLOCK = 256  # of the vocabulary, in a draw
_FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Slots(NamedTuple):
    """One request's values, or with a leading axis those of all slots."""

    history: Any  # int32 [longest sequence]
    floats: Any  # float32, in the order of _FLOATS
    integers: Any  # int32: top_k, the prompt's length, whether log-probabilities are wanted
    key: Any  # uint32 [2]
    bias_tokens: Any
    biases: Any


class Drawn(NamedTuple):
    token: Any  # [rows]
    logprob: Any  # [rows]; this and the rest are zeros when no row wants them
    top_tokens: Any  # [rows, MAX_TOP_LOGPROBS]
    top_logprobs: Any


def slot_of(sampling: Sampling, tokens: list[int], prompt_length: int, max_length: int) -> Slots:
    def padded(values: Any, size: int, dtype: Any) -> np.ndarray:
        return np.pad(np.fromiter(values, dtype), (0, size - len(values)))

    wants_logprobs = sampling.logprobs is not None or sampling.prompt_logprobs
    return Slots(
        padded(tokens, max_length, np.int32),
        np.array([getattr(sampling, name) for name in _FLOATS], np.float32),
        np.array([sampling.top_k, prompt_length, wants_logprobs], np.int32),
        np.array(divmod((sampling.seed or 0) % 2**64, 2**32), np.uint32),
        padded(sampling.logit_bias.keys(), MAX_LOGIT_BIASES, np.int32),
        padded(sampling.logit_bias.values(), MAX_LOGIT_BIASES, np.float32),
    )


def sample(
    logits: jax.Array,  # float32 [rows, vocabulary]
    slots: Slots,
    slot: jax.Array,  # [rows]
    position: jax.Array,  # [rows], of the token that made the logits
    given: jax.Array,  # [rows]: a token to score in place of drawing one, or -1
    real_tokens: int,  # ids from here on only pad the model's vocabulary
) -> tuple[Slots, Drawn]:
    """Also appends each token to its history, from where the next step reads it without waiting for the host."""
    rows, draws = jnp.arange(len(slot))[:, None], given < 0
    temperature, top_p, min_p, repetition, presence, frequency = slots.floats[slot].T[..., None]
    top_k, prompt_length, wants_logprobs = slots.integers[slot].T[..., None]

    def only_if(needed: jax.Array, stage: Callable[[Any], Any], value: Any) -> Any:
        return jax.lax.cond(jnp.any(needed & draws[:, None]), stage, lambda value: value, value)

    def adjusted() -> jax.Array:
        return only_if((repetition != 1) | (presence != 0) | (frequency != 0), penalize, biased())

    def biased() -> jax.Array:
        return logits[:, :real_tokens].at[rows, slots.bias_tokens[slot]].add(slots.biases[slot])

    def penalize(scores: jax.Array) -> jax.Array:
        history = slots.history[slot]
        index = jnp.arange(history.shape[1])
        known = index <= position[:, None]
        seen = jnp.zeros(scores.shape, bool).at[rows, history].max(known)
        count = jnp.zeros(scores.shape).at[rows, history].add(jnp.where(known & (index >= prompt_length), 1.0, 0.0))
        scores = jnp.where(seen, jnp.where(scores > 0, scores / repetition, scores * repetition), scores)
        return scores - presence * (count > 0) - frequency * count

    def in_full() -> jax.Array:
        scores = adjusted()
        weights = jnp.exp((scores - scores.max(-1, keepdims=True)) / jnp.maximum(temperature, _GREEDY_BELOW))
        weights = only_if(top_k > 0, lambda w: _keep_largest(w, jnp.ones_like(w), top_k, top_k > 0), weights)
        weights = only_if(
            top_p < 1, lambda w: _keep_largest(w, w, top_p * w.sum(-1, keepdims=True), top_p < 1), weights
        )
        drawn = jax.vmap(_draw)(jnp.where(weights >= min_p, weights, 0), slots.key[slot], position)
        return jnp.where(temperature[:, 0] < _GREEDY_BELOW, _argmax(scores), drawn)

    neutral = (temperature < _GREEDY_BELOW) & (repetition == 1) & (presence == 0) & (frequency == 0)
    plainly_greedy = jnp.all((neutral[:, 0] & (slots.biases[slot] == 0).all(-1)) | ~draws)
    token = jnp.where(draws, jax.lax.cond(plainly_greedy, lambda: _argmax(logits[:, :real_tokens]), in_full), given)

    def report() -> Drawn:
        total = jax.nn.logsumexp(logits, -1, keepdims=True)
        top, top_tokens = jax.lax.top_k(logits[:, :real_tokens], min(MAX_TOP_LOGPROBS, real_tokens))
        return Drawn(token, (logits[rows, token[:, None]] - total)[:, 0], top_tokens, top - total)

    silent = jax.tree.map(jnp.zeros_like, jax.eval_shape(report))._replace(token=token)
    drawn = jax.lax.cond(wants_logprobs.any(), report, lambda: silent)
    return slots._replace(history=slots.history.at[slot, position + 1].set(token, mode="drop")), drawn


def _argmax(scores: jax.Array) -> jax.Array:
    """Two plain reductions, which a CPU vectorises; it does not vectorise `argmax`."""
    last = scores.shape[-1] - 1
    index = jnp.where(scores == scores.max(-1, keepdims=True), jnp.arange(last + 1, dtype=jnp.float32), last)
    return index.min(-1).astype(jnp.int32)


def _keep_largest(weights: jax.Array, worth: jax.Array, goal: jax.Array, applies: jax.Array) -> jax.Array:
    """Zeroes all but the fewest largest weights whose `worth` adds up to `goal`, and those that tie with them.

    Weights lie in [0, 1], where floats are ordered as their bits are. So the threshold is found bit by bit, unsorted.
    """
    bits, one = jax.lax.bitcast_convert_type(weights, jnp.int32), np.float32(1).view(np.int32)

    def refine(step: jax.Array, threshold: jax.Array) -> jax.Array:
        trial = threshold | (1 << (29 - step))
        enough = jnp.sum(jnp.where(bits >= trial, worth, 0), -1, keepdims=True) >= goal
        return jnp.where(enough & applies & (trial <= one), trial, threshold)

    return jnp.where(bits >= jax.lax.fori_loop(0, 30, refine, jnp.zeros(goal.shape, jnp.int32)), weights, 0)


def _draw(weights: jax.Array, key: jax.Array, position: jax.Array) -> jax.Array:
    """A block of the vocabulary, then a token in it: exact, and with far fewer random numbers than tokens."""
    outer, inner = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position))
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    block = jax.random.categorical(outer, jnp.log(blocks.sum(-1)))
    return block * _BLOCK + jax.random.categorical(inner, jnp.log(blocks[block]))
