"""Group relative policy optimisation (arXiv 2402.03300).

A completion's advantage A is its reward less its group's mean, over their deviation. With ρ the ratio of a token's
probability to that at the rollout, and r the ratio of the reference's probability to it, the token's loss is

    −min(ρ A, clip(ρ, 1 − clip_low, 1 + clip_high) A) + β ρ (r − log r − 1)

All probabilities are at the sampling temperature. The losses differ in what the sum is divided by:

    dapo      the step's tokens                                         arXiv 2503.14476
    grpo      each completion's tokens, and then the completions
    dr_grpo   completions × sampling.max_tokens; A is not divided       arXiv 2503.20783
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...configs.base import Config
from ...errors import UserError, check_choice
from ...inputs.examples import Example
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means
from ..objective import Objective, Scores, StepOptions, choose_loss

_KEYS = ("loss", "beta", "rewards", "group_size", "clip_low", "clip_high", "updates", "scale_rewards", "mask_truncated")
_LARGEST_LOG_RATIO = 20.0  # so that no drift overflows


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Returns the advantages of rewards [groups, completions]. A NaN has none, and is in no mean or deviation."""
    judged = np.ma.masked_invalid(rewards)
    centred = (judged - judged.mean(1, keepdims=True)) * (judged.ptp(1, keepdims=True) > 0)
    if scale != "none":
        centred = centred / (judged.std(1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4)
    return centred.filled(0)


def build(config: Config) -> Objective:
    kind, settings = choose_loss(config.objective, "dapo", "grpo", "dr_grpo"), config.objective
    beta, temperature, scale = settings.beta, config.sampling.temperature, settings.scale_rewards
    check_choice("objective.scale_rewards", scale, ("auto", "group", "batch", "none"))
    scale = scale if scale != "auto" else "none" if kind == "dr_grpo" else "group"
    if settings.group_size < 2 or not temperature:
        raise UserError(
            "GRPO compares a prompt's completions, so objective.group_size must be at least 2, and"
            " sampling.temperature above 0."
        )
    if not settings.rewards:
        raise UserError("""GRPO needs objective.rewards, such as '["exact_answer"]' or a recipe's own functions.""")

    def prepare(examples: list[Example]) -> tuple[list[Example], Mapping[str, Any]]:
        origins = [each.origin for (each,) in examples if each.origin]
        rewards = np.reshape([origin.reward for origin in origins], (-1, settings.group_size))
        examples = [
            (dataclasses.replace(each, trained=each.trained & (not (settings.mask_truncated and origin.truncated))),)
            for (each,), origin in zip(examples, origins, strict=True)
        ]
        return examples, {"advantage": advantages(rewards, scale).ravel()}

    def read(policy: ModelOutput, reference: ModelOutput | None) -> PerTarget:
        log_prob, advantage = policy.scores((), temperature)["log_prob"], policy.given("advantage")
        old_log_prob = (
            jax.lax.stop_gradient(log_prob) if policy.batch.old_log_prob is None else policy.batch.old_log_prob
        )
        ratio = jnp.exp(jnp.minimum(log_prob - old_log_prob, _LARGEST_LOG_RATIO))
        free, bound = ratio * advantage, jnp.clip(ratio, 1 - settings.clip_low, 1 + settings.clip_high) * advantage
        clipped = bound < free
        values = {
            "log_prob": log_prob,
            "loss": -jnp.where(clipped, bound, free),
            "clipped": clipped.astype(jnp.float32),
        }
        if reference is None:
            return values
        gap = jnp.minimum(reference.scores((), temperature)["log_prob"] - log_prob, _LARGEST_LOG_RATIO)
        kl = ratio * (jnp.expm1(gap) - gap)
        return values | {"loss": values["loss"] + beta * kl, "kl": kl}

    def sequence_weights(scores: Scores) -> jax.Array:
        each = (config.sampling.max_tokens or config.data.max_length) if kind == "dr_grpo" else 1
        return scores.length if kind == "dapo" else each * scores.present[:, None]

    def compute(scores: Scores) -> Means:
        loss = scores.sums["loss"] / (jnp.maximum(scores.length, 1) if kind == "grpo" else 1)
        per_token = {name: Mean(each.sum(), scores.length.sum()) for name, each in scores.sums.items()}
        return per_token | {"loss": Mean(loss.sum(), sequence_weights(scores).sum())}

    return Objective(
        compute,
        uses_reference=beta > 0,
        keys=_KEYS + ("reference",) * (beta > 0),
        read=read,
        prepare=prepare,
        given=("advantage",),
        group=settings.group_size,
        rewarded=True,
        step=StepOptions(
            sequence_weights=sequence_weights,
            updates=settings.updates,
            progress_metrics=("reward", "completion_length"),
        ),
    )
