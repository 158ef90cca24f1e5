"""A reward model: a score r, read at a sequence's last token. A pair's loss is Bradley and Terry's,

−log σ(r_chosen − r_rejected − margin) + centering · (r_chosen + r_rejected)²     (arXiv 2307.09288, 2312.09244)
"""

import math
from collections.abc import Mapping
from typing import Any

import jax

from ...configs.base import Config
from ...errors import UserError
from ...inputs.examples import Example, Origin, at_end
from ..forward import ModelOutput, PerTarget
from ..means import Means, mean_over
from ..objective import DataOptions, ModelOptions, Objective, Scores, StepOptions


def build(config: Config) -> Objective:
    margin, centering = config.objective.margin, config.objective.centering

    def prepare(examples: list[Example]) -> tuple[list[Example], Mapping[str, Any]]:
        margins = [margin + _margin(chosen.origin) for chosen, _ in examples]
        return [tuple(at_end(each.tokens) for each in pair) for pair in examples], {"margin": margins}

    def read(policy: ModelOutput, _: ModelOutput | None) -> PerTarget:
        return {"reward": policy.at_targets(policy.model.reward(policy.hidden))}

    def compute(scores: Scores) -> Means:
        chosen, rejected = scores.sums["reward"].T
        loss = -jax.nn.log_sigmoid(chosen - rejected - scores.given["margin"]) + centering * (chosen + rejected) ** 2
        values = {
            "loss": loss,
            "reward_accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }
        return {name: mean_over(scores.present, value) for name, value in values.items()}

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


def _margin(origin: Origin | None) -> float:
    assert origin is not None
    value = next((value for name, value in origin.columns.items() if name.strip().lower() == "margin"), None)
    try:
        if math.isfinite(margin := float(value or 0)):
            return margin
    except (TypeError, ValueError):
        pass
    raise UserError(f"{origin.where}: margin must be a number, not {str(value)[:40]!r}.")
