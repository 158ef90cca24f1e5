"""Supervised fine-tuning. With label smoothing ε and the normalizer Z, a trained token's loss is

    −(1 − ε) log p(token) − ε · the mean of log p over the vocabulary + z_loss · log² Z     (arXiv 2204.02311)

and the step's loss is the mean over all its trained tokens.
"""

from ml_collections import ConfigDict

from ..objective import Mean, Means, Objective, Scores


def build(config: ConfigDict) -> Objective:
    smoothing, z_loss = config.objective.label_smoothing, config.objective.z_loss

    def compute(scores: Scores) -> Means:
        count, surprise = scores.length.sum(), -scores.log_prob.sum()
        loss = surprise
        if smoothing:
            loss = (1 - smoothing) * surprise - smoothing * scores.sums["mean_log_prob"].sum()
        if z_loss:
            loss += z_loss * scores.sums["z"].sum()
        means = {"loss": Mean(loss, count), "perplexity": Mean(surprise, count)}
        return means | ({"accuracy": Mean(scores.sums["correct"].sum(), count)} if "correct" in scores.sums else {})

    sums = ("mean_log_prob",) * bool(smoothing) + ("z",) * bool(z_loss)
    keys = ("label_smoothing", "z_loss")
    return Objective(compute, parts=lambda scores: scores.length, sums=sums, optional_sums=("correct",), keys=keys)
