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

_MAX_LOG_PROB = -1e-6  # float32 may round a log-probability above this to zero, where the odds are infinite


def build(config: Config) -> Objective:
    """Returns the ORPO objective. An example is a pair of sequences: the chosen answer, and then the rejected one."""
    beta = config.objective.beta
    train_prompt = config.objective.train_prompt

    def prepare(examples: list[Example]) -> tuple[list[Example], Mapping[str, Any]]:
        """Notes where each chosen answer starts, and with `train_prompt` makes its prompt a target too."""
        starts = [_answer_start(chosen) for chosen, _ in examples]
        if train_prompt:
            examples = [
                (_with_trained_prompt(chosen, start), rejected)
                for (chosen, rejected), start in zip(examples, starts, strict=True)
            ]
        # The loss is divided by the number of pairs. This factor makes its first term a mean over tokens instead.
        chosen_tokens = sum(np.count_nonzero(chosen.trained) for chosen, _ in examples)
        return examples, {"answer_start": starts, "pairs_per_token": len(examples) / max(chosen_tokens, 1)}

    def read(policy: ModelOutput, reference: ModelOutput | None) -> PerTarget:
        """Returns the log-probabilities [rows, targets] of the answers alone, and as "likelihood" of all targets."""
        log_prob = policy.scores()["log_prob"]
        is_rejected = policy.batch.rows.target_sequence % 2 == 1
        is_after_prompt = policy.positions >= policy.given("answer_start")
        in_answer = (is_rejected | is_after_prompt).astype(jnp.float32)
        return {"log_prob": log_prob * in_answer, "answer_length": in_answer, "likelihood": log_prob}

    def compute(scores: Scores) -> Means:
        """Returns the loss and the metrics of the pairs in this microbatch."""
        length = scores.sums["answer_length"]  # [pairs, 2]
        mean_log_prob = scores.log_prob / jnp.maximum(length, 1)
        has_odds = jnp.all(length > 0, axis=1)  # an empty answer has none
        log_odds = mean_log_prob - jnp.log(-jnp.expm1(jnp.minimum(mean_log_prob, _MAX_LOG_PROB)))
        log_odds_chosen, log_odds_rejected = log_odds.T  # each [pairs]
        log_odds_ratio = log_odds_chosen - log_odds_rejected
        nll = -scores.sums["likelihood"][:, 0]
        reward_chosen, reward_rejected = beta * mean_log_prob.T
        loss = nll * scores.given["pairs_per_token"] - beta * has_odds * jax.nn.log_sigmoid(log_odds_ratio)

        likelihood_chosen, likelihood_rejected = mean_log_prob.T  # the rewards would all be 0 if beta is
        per_pair = {
            "loss": loss,
            "reward_accuracy": has_odds & (likelihood_chosen > likelihood_rejected),
            "reward_margin": has_odds * (reward_chosen - reward_rejected),
            "log_odds_ratio": has_odds * log_odds_ratio,
        }
        means = {name: mean_over(scores.present, values) for name, values in per_pair.items()}
        means["likelihood_loss"] = Mean(nll.sum(), scores.length[:, 0].sum())
        return means

    return Objective(
        compute,
        sequences=2,
        keys=("beta", "train_prompt"),
        read=read,
        prepare=prepare,
        given=("answer_start", "pairs_per_token"),
        step=StepOptions(progress_metrics=("reward_accuracy",)),
    )


def _answer_start(sequence: TokenSequence) -> int:
    """Returns the position of the first trained token, or the sequence's length if it has none."""
    return int(np.argmax([*sequence.trained, True]))


def _with_trained_prompt(sequence: TokenSequence, answer_start: int) -> TokenSequence:
    """Returns the sequence with its prompt trained too. A tool's result within the answer stays untrained."""
    trained = sequence.trained.copy()
    trained[1:answer_start] = True  # nothing predicts the first token
    return dataclasses.replace(sequence, trained=trained)
