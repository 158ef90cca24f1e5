"""Direct preference optimisation (arXiv 2305.18290).

With r = log π(answer) − log π_ref(answer) and h = r_chosen − r_rejected, a pair's loss is

    sigmoid   −(1 − ε) log σ(βh) − ε log σ(−βh)    ε is the label smoothing
    hinge     max(0, 1 − βh)                       SLiC, arXiv 2305.10425
    ipo       (h − 1/(2β))², with r per token      arXiv 2310.12036
"""

import jax
import jax.numpy as jnp

from ...configs.base import Config
from ...errors import UserError
from ..means import Means, mean_over
from ..objective import Objective, Scores, StepOptions, choose_loss


def build(config: Config) -> Objective:
    kind = choose_loss(config.objective, "sigmoid", "ipo", "hinge")
    beta, smoothing = config.objective.beta, config.objective.label_smoothing
    if not beta:
        raise UserError("objective.beta is 0.0; it must be above 0 in DPO.")
    if smoothing >= 0.5 or config.objective.z_loss:
        raise UserError("In DPO, objective.label_smoothing must be below 0.5, and objective.z_loss 0.")
    if smoothing and kind != "sigmoid":
        raise UserError(f"objective.label_smoothing belongs to the sigmoid loss; set it to 0 for {kind}.")

    def compute(scores: Scores) -> Means:
        assert scores.reference is not None
        ratio = scores.log_prob - scores.reference
        length = jnp.maximum(scores.length, 1)
        chosen, rejected = beta * ratio.T
        margin = chosen - rejected
        if kind == "sigmoid":
            loss = -(1 - smoothing) * jax.nn.log_sigmoid(margin) - smoothing * jax.nn.log_sigmoid(-margin)
        elif kind == "hinge":
            loss = jax.nn.relu(1 - margin)
        else:
            loss = (jnp.subtract(*(ratio / length).T) - 1 / (2 * beta)) ** 2
        values = {
            "loss": loss,
            "reward_accuracy": margin > 0,
            "reward_margin": margin,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            # Needs no reference, so it also says something of the model before training.
            "likelihood_accuracy": jnp.greater(*(scores.log_prob / length).T),
        }
        return {name: mean_over(scores.present, value) for name, value in values.items()}

    return Objective(
        compute,
        sequences=2,
        uses_reference=True,
        keys=("loss", "beta", "label_smoothing", "reference", "precompute_reference"),
        step=StepOptions(progress_metrics=("reward_accuracy",)),
    )
