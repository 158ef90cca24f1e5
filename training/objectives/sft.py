"""Supervised fine-tuning: the negative log-likelihood, averaged over all trained tokens of the step."""

from ml_collections import ConfigDict

from ..objective import Mean, Means, Objective, Scores


def build(config: ConfigDict) -> Objective:
    def compute(scores: Scores) -> Means:
        return {"loss": Mean(-scores.log_prob.sum(), scores.length.sum())}

    return Objective(compute, parts=lambda scores: scores.length)
