"""Reward modelling. The model gives a sequence a score r, which is read at its last token.

A pair's loss is Bradley and Terry's, with a margin (arXiv 2307.09288) and a centering term (arXiv 2312.09244):

    −log σ(r_chosen − r_rejected − margin) + centering · (r_chosen + r_rejected)²
"""

import math
from collections.abc import Mapping
from typing import Any

import jax

from ...configs.base import Config
from ...errors import UserError
from ...inputs.examples import Example, Origin, with_target_at_end
from ..forward import ModelOutput, PerTarget
from ..means import Means, mean_over
from ..objective import DataOptions, ModelOptions, Objective, Scores, StepOptions


def build(config: Config) -> Objective:
    """Returns the objective of a reward model. An example is a pair: the chosen sequence, and then the rejected one."""
    margin = config.objective.margin
    centering = config.objective.centering

    def prepare(examples: list[Example]) -> tuple[list[Example], Mapping[str, Any]]:
        """Gives each sequence a single target, at its end, and each pair its margin."""
        margins = [margin + _row_margin(chosen.origin) for chosen, _ in examples]
        examples = [
            (with_target_at_end(chosen.tokens), with_target_at_end(rejected.tokens)) for chosen, rejected in examples
        ]
        return examples, {"margin": margins}

    def read(policy: ModelOutput, reference: ModelOutput | None) -> PerTarget:
        """Returns the score at each target, as [rows, targets]."""
        return {"reward": policy.at_targets(policy.model.reward(policy.hidden))}

    def compute(scores: Scores) -> Means:
        """Returns the loss and the metrics, each as a mean over the pairs in this microbatch."""
        chosen, rejected = scores.sums["reward"].T  # each [pairs]
        loss = -jax.nn.log_sigmoid(chosen - rejected - scores.given["margin"]) + centering * (chosen + rejected) ** 2
        per_pair = {
            "loss": loss,
            "reward_accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }
        return {name: mean_over(scores.present, values) for name, values in per_pair.items()}

    return Objective(
        compute,
        sequences=2,
        keys=("margin", "centering"),
        read=read,
        prepare=prepare,
        given=("margin",),
        data=DataOptions(keeps_origins=True),
        model=ModelOptions(config_fields=lambda source, _: source.family.reward_fields, trains_reward_head=True),
        step=StepOptions(progress_metrics=("reward_accuracy",)),
    )


def _row_margin(origin: Origin | None) -> float:
    """Returns the number in a row's `margin` column, or 0 if it has none."""
    assert origin is not None
    value = next((value for name, value in origin.columns.items() if name.strip().lower() == "margin"), None)
    try:
        margin = float(value or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise UserError(f"{origin.where}: margin must be a number, not {str(value)[:40]!r}.")
    return margin
