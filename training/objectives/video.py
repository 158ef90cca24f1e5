"""Next-token prediction over text and frame codes (Large World Model, arXiv 2402.08268). The loss is

    text_weight · the mean of −log p over the step's text tokens + vision_weight · the same over its codes

where each kind of token has its own head, and so its own softmax.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...configs.base import Config, DataConfig, VideoConfig
from ...errors import UserError
from ...inputs.examples import Example
from ...inputs.readers.records import Record
from ...inputs.tokenizer.tokenizer import Tokenizer
from ...layers.architecture import Architecture
from ...video.clips import Vocabulary, encode_row, fit_frames
from ...weights.sources import ModelSource
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means
from ..objective import DataOptions, ModelOptions, Objective, Scores, StepOptions, weigh_tokens_equally


def build(config: Config) -> Objective:
    video, more = config.video, () if config.log.lean else ("correct",)
    _check(video)
    weights = {"text": video.text_weight, "vision": video.vision_weight}
    first_code = 0  # known once there is a model to encode rows for, which is before any example exists

    def encoder(tokenizer: Tokenizer, arch: Architecture, trains: bool) -> Callable[[Record], Example]:
        nonlocal first_code
        first_code = arch.vocab_size
        vocabulary = Vocabulary(tokenizer, first_code, arch.vision_codes - 2, arch.frame_codes)
        return functools.partial(
            encode_row, vocabulary=vocabulary, video=video, columns=config.data.columns, seed=config.seed, trains=trains
        )

    def prepare(examples: list[Example]) -> tuple[list[Example], Mapping[str, Any]]:
        """The step divides by all its tokens, so a token weighs its kind's weight over its kind's share."""
        is_code = np.concatenate([each.tokens[each.trained] for (each,) in examples]) >= first_code
        counts = {"text": np.count_nonzero(~is_code), "vision": np.count_nonzero(is_code)}
        return examples, {kind: weights[kind] * len(is_code) / max(int(count), 1) for kind, count in counts.items()}

    def read(policy: ModelOutput, _: ModelOutput | None) -> PerTarget:
        rows, model, values = policy.batch.rows, policy.model, PerTarget()
        code = rows.target_token - model.arch.vocab_size
        for kind, head, own, token in (
            ("text", model.output_head(), code < 0, rows.target_token),
            ("vision", model.vision_head(), code >= 0, code),
        ):
            scores = head.scores(policy.hidden, rows.target_slot, jnp.where(own, token, 0), policy.context, more)
            values |= {f"{kind}_{name}": jnp.where(own, each, 0.0) for name, each in (scores | {"count": 1.0}).items()}
        return values

    def compute(scores: Scores) -> Means:
        sums, means = scores.sums, {}
        loss = -sum(jnp.sum(scores.given[kind][:, None] * sums[f"{kind}_log_prob"]) for kind in weights)
        for kind in weights:
            means[f"{kind}_loss"] = Mean(-sums[f"{kind}_log_prob"].sum(), count := sums[f"{kind}_count"].sum())
            if more:
                means[f"{kind}_accuracy"] = Mean(sums[f"{kind}_correct"].sum(), count)
        return {"loss": Mean(jnp.asarray(loss), scores.length.sum())} | means

    return Objective(
        compute,
        read=read,
        prepare=prepare,
        given=tuple(weights),
        encoder=encoder,
        data=DataOptions(fit_tokenizer=functools.partial(_with_frames, video, config.data, config.seed)),
        model=ModelOptions(config_fields=functools.partial(_model_fields, video)),
        step=StepOptions(sequence_weights=weigh_tokens_equally, progress_metrics=("text_loss", "vision_loss")),
    )


def _check(video: VideoConfig) -> None:
    if video.size % video.patch:
        raise UserError(f"video.size is {video.size}; it must be a multiple of video.patch, which is {video.patch}.")
    if video.caption_dropout + video.caption_last > 1:
        raise UserError("video.caption_dropout and video.caption_last are shares of the rows: together at most 1.")
    if not video.text_weight and not video.vision_weight:
        raise UserError("video.text_weight and video.vision_weight are both 0, so nothing would be learned.")


def _with_frames(video: VideoConfig, data: DataConfig, seed: int, tokenizer: Tokenizer) -> Tokenizer:
    """A model that has learned video keeps its frame tokenizer: to it, another's codes would mean nothing."""
    frames = tokenizer.frames
    if frames is None:
        return tokenizer if video.frame_codes else tokenizer.with_frames(fit_frames(video, data, seed))
    for key, value in {"frame_codes": 0, "size": frames.size, "patch": frames.patch, "fps": frames.fps}.items():
        if getattr(video, key) != value:
            raise UserError(f"video.{key} is {getattr(video, key)}, but the model's own frame tokenizer needs {value}.")
    return tokenizer


def _model_fields(video: VideoConfig, source: ModelSource, tokenizer: Tokenizer | None) -> dict[str, int]:
    arch, codes, frame_codes = source.arch, video.codes, video.frame_codes or (video.size // video.patch) ** 2
    if tokenizer and tokenizer.frames:
        codes = len(tokenizer.frames.codebook)
    elif arch.vision_codes and not video.frame_codes:  # a plan, for a model that has its frame tokenizer
        return {}
    if arch.vision_codes and (arch.vision_codes - 2, arch.frame_codes) != (codes, frame_codes):
        raise UserError(
            f"{source.name} has {arch.vision_codes - 2} codes, {arch.frame_codes} a frame, but the data has {codes},"
            f" {frame_codes} a frame. Check video.codes and video.frame_codes."
        )
    return {"vision_vocab_size": codes + 2, "vision_frame_codes": frame_codes}
