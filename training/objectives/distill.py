"""Distillation (arXiv 1503.02531). With the teacher's and the student's distributions t and s at a temperature,

    alpha · D(t, s) − (1 − alpha) · log p(token)

is averaged over the step's trained tokens. D is KL(t, s), KL(s, t) or the Jensen–Shannon divergence. As in TRL, it is
not multiplied by the squared temperature. On-policy, the tokens are the student's own samples (arXiv 2306.13649).
"""

from ...configs.base import Config, ObjectiveConfig
from ...errors import UserError
from ...layers.divergence import jensen_shannon, kl
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means
from ..objective import Objective, Scores, StepOptions, choose_loss, weigh_tokens_equally

_KEYS = ("loss", "teacher", "teacher_preset", "teacher_dtype", "teacher_quant", "temperature", "alpha", "on_policy")


def build(config: Config) -> Objective:
    """Returns the distillation objective. The model that trains is the student, and the second model the teacher."""
    settings = config.objective
    loss_type = choose_loss(settings, "forward_kl", "reverse_kl", "jsd")
    _check_settings(settings)
    alpha = settings.alpha
    uses_labels = alpha < 1

    def read(student: ModelOutput, teacher: ModelOutput | None) -> PerTarget:
        """Returns each target's "divergence", and its "log_prob" if the loss needs that, as [rows, targets]."""
        assert teacher is not None
        # A distribution is given as a head and its input, so that the logits need never exist whole.
        t = (teacher.head(settings.temperature), teacher.hidden)
        s = (student.head(settings.temperature), student.hidden)
        if loss_type == "forward_kl":
            divergence = kl(t, s, student.context)
        elif loss_type == "reverse_kl":
            divergence = kl(s, t, student.context)
        else:
            divergence = jensen_shannon(t, s, student.context)

        per_token = {"divergence": student.at_targets(divergence)}
        if uses_labels:
            per_token |= student.scores()
        return per_token

    def compute(scores: Scores) -> Means:
        """Returns the loss and the metrics, each as a mean over the trained tokens in this microbatch."""
        num_tokens = scores.length.sum()
        divergence = scores.sums["divergence"].sum()
        nll = -scores.log_prob.sum() if uses_labels else 0 * divergence
        means = {
            "loss": Mean(alpha * divergence + (1 - alpha) * nll, num_tokens),
            "divergence": Mean(divergence, num_tokens),
        }
        if uses_labels:
            means["perplexity"] = Mean(nll, num_tokens)
        return means

    return Objective(
        compute,
        uses_reference=True,
        reference_key="teacher",
        keys=_KEYS,
        read=read,
        group=1 if settings.on_policy else 0,
        step=StepOptions(
            sequence_weights=weigh_tokens_equally, progress_metrics=("divergence",) if uses_labels else ()
        ),
    )


def _check_settings(config: ObjectiveConfig) -> None:
    if not config.teacher:
        raise UserError("objective.name=distill needs objective.teacher: a hub id or a folder.")
    if config.alpha > 1:
        raise UserError(f"objective.alpha is {config.alpha}; it is the divergence's share of the loss, from 0 to 1.")
    if config.on_policy and config.alpha < 1:
        raise UserError(
            "objective.on_policy needs objective.alpha=1: the student writes the answers, so there are no labels."
        )
