"""Supervised fine-tuning. With label smoothing ε and the softmax's normalizer Z, a trained token's loss is

    −(1 − ε) log p(token) − ε · the mean of log p over the vocabulary + z_loss · log² Z     (arXiv 2204.02311)

and the step's loss is the mean over all its trained tokens.
"""

from ...configs.base import Config
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means
from ..objective import Objective, Scores, StepOptions, weigh_tokens_equally


def build(config: Config) -> Objective:
    """Returns the SFT objective. An example is one sequence, and the data says which of its tokens are trained on."""
    smoothing = config.objective.label_smoothing
    z_loss = config.objective.z_loss

    # The head always computes each target's "log_prob". These further values cost time, so they must be asked for.
    extra_scores = []
    if smoothing:
        extra_scores.append("mean_log_prob")  # over the vocabulary
    if z_loss:
        extra_scores.append("z")  # log² Z
    if not config.log.lean:
        extra_scores.append("correct")  # 1 if the target is the most likely token

    def read(policy: ModelOutput, reference: ModelOutput | None) -> PerTarget:
        """Returns the values of each target, as [rows, targets]. `compute` gets their sums over each sequence."""
        return policy.scores(extra_scores)

    def compute(scores: Scores) -> Means:
        """Returns the loss and the metrics, each as a mean over the trained tokens in this microbatch."""
        num_tokens = scores.length.sum()
        nll = -scores.log_prob.sum()
        loss = nll
        if smoothing:
            loss = (1 - smoothing) * nll - smoothing * scores.sums["mean_log_prob"].sum()
        if z_loss:
            loss += z_loss * scores.sums["z"].sum()

        # The metric named "perplexity" is exponentiated when it is logged.
        means = {"loss": Mean(loss, num_tokens), "perplexity": Mean(nll, num_tokens)}
        if "correct" in scores.sums:
            means["accuracy"] = Mean(scores.sums["correct"].sum(), num_tokens)
        return means

    return Objective(
        compute,
        keys=("label_smoothing", "z_loss"),
        read=read,
        step=StepOptions(sequence_weights=weigh_tokens_equally),
    )
