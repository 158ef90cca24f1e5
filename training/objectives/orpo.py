"""Odds ratio preference optimisation (arXiv 2403.07691). It needs no reference model.

With p an answer's geometric mean probability per token, and odds = p / (1 − p), the loss is

    the mean of −log p(token) over the step's chosen tokens − β · the mean of log σ(log odds_chosen − log odds_rejected)
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...configs.base import Config
from ...inputs.examples import Example, TokenSequence
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means, mean_over
from ..objective import Objective, Scores, StepOptions

_CERTAIN = -1e-6  # float32 rounds a log-probability this close to zero, where the odds are infinite


def build(config: Config) -> Objective:
    beta, train_prompt = config.objective.beta, config.objective.train_prompt

    def prepare(examples: list[Example]) -> tuple[list[Example], Mapping[str, Any]]:
        starts = [int(np.argmax([*chosen.trained, True])) for chosen, _ in examples]
        if train_prompt:
            examples = [
                (_with_trained_prompt(chosen, start), rejected)
                for (chosen, rejected), start in zip(examples, starts, strict=True)
            ]
        tokens = sum(np.count_nonzero(chosen.trained) for chosen, _ in examples)
        return examples, {"answer_start": starts, "pairs_per_token": len(examples) / max(tokens, 1)}

    def read(policy: ModelOutput, _: ModelOutput | None) -> PerTarget:
        log_prob, rejected = policy.scores()["log_prob"], policy.batch.rows.target_sequence % 2 == 1
        answer = (rejected | (policy.positions >= policy.given("answer_start", 2))).astype(jnp.float32)
        return {"log_prob": log_prob * answer, "answer_length": answer, "likelihood": log_prob}

    def compute(scores: Scores) -> Means:
        length = scores.sums["answer_length"]
        mean, both = scores.log_prob / jnp.maximum(length, 1), jnp.all(length > 0, 1)  # an empty answer has no odds
        log_odds = mean - jnp.log(-jnp.expm1(jnp.minimum(mean, _CERTAIN)))
        ratio, nll = jnp.subtract(*log_odds.T), -scores.sums["likelihood"][:, 0]
        chosen, rejected = beta * mean.T
        values = {
            "loss": nll * scores.given["pairs_per_token"] - beta * both * jax.nn.log_sigmoid(ratio),
            "reward_accuracy": both & jnp.greater(*mean.T),
            "reward_margin": both * (chosen - rejected),
            "log_odds_ratio": both * ratio,
        }
        means = {name: mean_over(scores.present, value) for name, value in values.items()}
        return means | {"likelihood_loss": Mean(nll.sum(), scores.length[:, 0].sum())}

    return Objective(
        compute,
        sequences=2,
        keys=("beta", "train_prompt"),
        read=read,
        prepare=prepare,
        given=("answer_start", "pairs_per_token"),
        step=StepOptions(progress_metrics=("reward_accuracy",)),
    )


def _with_trained_prompt(sequence: TokenSequence, answer_start: int) -> TokenSequence:
    trained = sequence.trained.copy()  # a tool's result within the answer stays untrained
    trained[1:answer_start] = True
    return dataclasses.replace(sequence, trained=trained)
