"""Supervised fine-tuning. With label smoothing ε and the normalizer Z, a trained token's loss is

    −(1 − ε) log p(token) − ε · the mean of log p over the vocabulary + z_loss · log² Z     (arXiv 2204.02311)

and the step's loss is the mean over all its trained tokens.
"""

from ...configs.base import Config
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means
from ..objective import Objective, Scores, StepOptions, weigh_tokens_equally


def build(config: Config) -> Objective:
    smoothing, z_loss = config.objective.label_smoothing, config.objective.z_loss

    # The head computes these for each target only if they are asked for.
    wanted = {"mean_log_prob": smoothing, "z": z_loss, "correct": not config.log.lean}

    def read(policy: ModelOutput, _: ModelOutput | None) -> PerTarget:
        return policy.scores([name for name, is_wanted in wanted.items() if is_wanted])

    def compute(scores: Scores) -> Means:
        count, nll = scores.length.sum(), -scores.log_prob.sum()
        loss = nll
        if smoothing:
            loss = (1 - smoothing) * nll - smoothing * scores.sums["mean_log_prob"].sum()
        if z_loss:
            loss += z_loss * scores.sums["z"].sum()
        means = {"loss": Mean(loss, count), "perplexity": Mean(nll, count)}
        return means | ({"accuracy": Mean(scores.sums["correct"].sum(), count)} if "correct" in scores.sums else {})

    return Objective(
        compute,
        keys=("label_smoothing", "z_loss"),
        read=read,
        step=StepOptions(sequence_weights=weigh_tokens_equally),
    )
