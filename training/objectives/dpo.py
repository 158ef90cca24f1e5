"""Direct preference optimisation (arXiv 2305.18290).

With r = log π(answer) − log π_ref(answer) and h = r_chosen − r_rejected, a pair's loss is

    sigmoid   −(1 − ε) log σ(βh) − ε log σ(−βh)    ε is the label smoothing
    hinge     max(0, 1 − βh)                       SLiC, arXiv 2305.10425
    ipo       (h − 1/(2β))², with r per token      arXiv 2310.12036

The step's loss is the mean over its pairs.
"""

import jax
import jax.numpy as jnp

from ...configs.base import Config, ObjectiveConfig
from ...errors import UserError
from ..means import Means, mean_over
from ..objective import Objective, Scores, StepOptions, choose_loss


def build(config: Config) -> Objective:
    """Returns the DPO objective. An example is a pair of sequences: the chosen answer, and then the rejected one."""
    loss_type = choose_loss(config.objective, "sigmoid", "ipo", "hinge")
    _check_settings(config.objective, loss_type)
    beta = config.objective.beta
    smoothing = config.objective.label_smoothing

    def compute(scores: Scores) -> Means:
        """Returns the loss and the metrics, each as a mean over the pairs in this microbatch."""
        assert scores.reference is not None
        log_ratio = scores.log_prob - scores.reference  # [pairs, 2]
        length = jnp.maximum(scores.length, 1)  # the pairs of other microbatches have no tokens here
        reward_chosen, reward_rejected = beta * log_ratio.T  # each [pairs]
        margin = reward_chosen - reward_rejected

        if loss_type == "sigmoid":
            loss = -(1 - smoothing) * jax.nn.log_sigmoid(margin) - smoothing * jax.nn.log_sigmoid(-margin)
        elif loss_type == "hinge":
            loss = jax.nn.relu(1 - margin)
        else:  # ipo
            ratio_chosen, ratio_rejected = (log_ratio / length).T
            loss = (ratio_chosen - ratio_rejected - 1 / (2 * beta)) ** 2

        per_pair = {
            "loss": loss,
            "reward_accuracy": margin > 0,
            "reward_margin": margin,
            "reward_chosen": reward_chosen,
            "reward_rejected": reward_rejected,
        }
        # All rewards are zero before training. This metric needs no reference, so it is informative from the start.
        likelihood_chosen, likelihood_rejected = (scores.log_prob / length).T
        per_pair["likelihood_accuracy"] = likelihood_chosen > likelihood_rejected
        return {name: mean_over(scores.present, values) for name, values in per_pair.items()}

    return Objective(
        compute,
        sequences=2,
        uses_reference=True,
        keys=("loss", "beta", "label_smoothing", "reference", "precompute_reference"),
        step=StepOptions(progress_metrics=("reward_accuracy",)),
    )


def _check_settings(config: ObjectiveConfig, loss_type: str) -> None:
    if not config.beta:
        raise UserError("objective.beta is 0.0; it must be above 0 in DPO.")
    if config.label_smoothing >= 0.5:
        raise UserError("In DPO, objective.label_smoothing must be below 0.5: it is the share of flipped pairs.")
    if config.z_loss:
        raise UserError("DPO has no z loss. Set objective.z_loss to 0.")
    if config.label_smoothing and loss_type != "sigmoid":
        raise UserError(f"objective.label_smoothing belongs to the sigmoid loss; set it to 0 for {loss_type}.")
