"""Distillation (arXiv 1503.02531). With the teacher's and the student's distributions t and s at a temperature,

    alpha · D(t, s) − (1 − alpha) · log p(token)

is averaged over the step's trained tokens. D is KL(t, s), KL(s, t) or the Jensen–Shannon divergence. As in TRL, it is
not multiplied by the squared temperature. On-policy, the tokens are the student's own samples (arXiv 2306.13649).
"""

from ...configs.base import Config
from ...errors import UserError
from ...layers.divergence import jensen_shannon, kl
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means
from ..objective import Objective, Scores, StepOptions, choose_loss, weigh_tokens_equally

_KEYS = ("loss", "teacher", "teacher_preset", "teacher_dtype", "teacher_quant", "temperature", "alpha", "on_policy")


def build(config: Config) -> Objective:
    kind, settings = choose_loss(config.objective, "forward_kl", "reverse_kl", "jsd"), config.objective
    alpha, temperature = settings.alpha, settings.temperature
    if not settings.teacher:
        raise UserError("objective.name=distill needs objective.teacher: a hub id or a folder.")
    if alpha > 1:
        raise UserError(f"objective.alpha is {alpha}; it is the divergence's share of the loss, from 0 to 1.")
    if settings.on_policy and alpha < 1:
        raise UserError("objective.on_policy needs objective.alpha=1: the student's own tokens are no labels.")

    def read(policy: ModelOutput, teacher: ModelOutput | None) -> PerTarget:
        assert teacher is not None
        sides = [(each.head(temperature), each.hidden) for each in (teacher, policy)]
        p, q = sides[::-1] if kind == "reverse_kl" else sides
        divergence = (jensen_shannon if kind == "jsd" else kl)(p, q, policy.context)
        return {"divergence": policy.at_targets(divergence)} | (policy.scores() if alpha < 1 else {})

    def compute(scores: Scores) -> Means:
        count, soft = scores.length.sum(), scores.sums["divergence"].sum()
        hard = -scores.log_prob.sum() if alpha < 1 else 0 * soft
        means = {"loss": Mean(alpha * soft + (1 - alpha) * hard, count), "divergence": Mean(soft, count)}
        return means | ({"perplexity": Mean(hard, count)} if alpha < 1 else {})

    return Objective(
        compute,
        uses_reference=True,
        reference_key="teacher",
        keys=_KEYS,
        read=read,
        group=int(settings.on_policy),
        step=StepOptions(sequence_weights=weigh_tokens_equally, progress_metrics=("divergence",) if alpha < 1 else ()),
    )
