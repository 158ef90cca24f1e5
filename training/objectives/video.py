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
from ...video.clips import encode_row, fit_frame_tokenizer
from ...video.frame_tokenizer import FrameTokenizer
from ...video.vocabulary import END_TOKENS, VideoVocabulary
from ...weights.model_source import ModelSource
from ..forward import ModelOutput, PerTarget
from ..means import Mean, Means
from ..objective import DataOptions, ModelOptions, Objective, Scores, StepOptions, weigh_tokens_equally


def build(config: Config) -> Objective:
    video = config.video
    _check(video)
    extra_scores = () if config.log.lean else ("correct",)
    weights = {"text": video.text_weight, "vision": video.vision_weight}
    first_code = 0  # known once there is a model to encode rows for, which is before any example exists

    def encoder(tokenizer: Tokenizer, arch: Architecture, training: bool) -> Callable[[Record], Example]:
        nonlocal first_code
        first_code = arch.vocab_size
        vocabulary = VideoVocabulary(
            tokenizer, first_code=first_code, codes=arch.vision_codes - END_TOKENS, frame_codes=arch.frame_codes
        )
        return functools.partial(
            encode_row,
            vocabulary=vocabulary,
            video=video,
            columns=config.data.columns,
            seed=config.seed,
            training=training,
        )

    def prepare(examples: list[Example]) -> tuple[list[Example], Mapping[str, Any]]:
        """Returns the weight of one token of each kind.

        The step divides by the number of all its tokens, so that is the kind's weight divided by the kind's share of
        them.
        """
        is_code = np.concatenate([sequence.tokens[sequence.trained] for (sequence,) in examples]) >= first_code
        counts = {"text": np.count_nonzero(~is_code), "vision": np.count_nonzero(is_code)}
        return examples, {kind: weights[kind] * len(is_code) / max(int(count), 1) for kind, count in counts.items()}

    def read(policy: ModelOutput, _: ModelOutput | None) -> PerTarget:
        """Returns each target's scores under its own kind's head, and 0 under the other kind's names."""
        rows, model = policy.batch.rows, policy.model
        values = PerTarget()
        code = rows.target_token - model.arch.vocab_size
        for kind, head, is_of_kind, token in (
            ("text", model.output_head(), code < 0, rows.target_token),
            ("vision", model.vision_head(), code >= 0, code),
        ):
            scores = head.scores(
                policy.hidden, rows.target_slot, jnp.where(is_of_kind, token, 0), policy.context, extra_scores
            )
            for name, score in (scores | {"count": 1.0}).items():
                values[f"{kind}_{name}"] = jnp.where(is_of_kind, score, 0.0)
        return values

    def compute(scores: Scores) -> Means:
        sums = scores.sums
        means = {}
        loss = -sum(jnp.sum(scores.given[kind][:, None] * sums[f"{kind}_log_prob"]) for kind in weights)
        for kind in weights:
            count = sums[f"{kind}_count"].sum()
            means[f"{kind}_loss"] = Mean(-sums[f"{kind}_log_prob"].sum(), count)
            if extra_scores:
                means[f"{kind}_accuracy"] = Mean(sums[f"{kind}_correct"].sum(), count)
        return {"loss": Mean(jnp.asarray(loss), scores.length.sum())} | means

    return Objective(
        compute,
        read=read,
        prepare=prepare,
        given=tuple(weights),
        encoder=encoder,
        data=DataOptions(fit_tokenizer=functools.partial(_with_frame_tokenizer, video, config.data, config.seed)),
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


def _with_frame_tokenizer(video: VideoConfig, data: DataConfig, seed: int, tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with a frame tokenizer that is fitted to the data, unless it has one or needs none.

    A model that has learned video keeps its frame tokenizer, because the codes of another would mean nothing to it.
    """
    existing = FrameTokenizer.of(tokenizer)
    if existing is None:
        if video.frame_codes:  # the rows hold the codes of an outside tokenizer
            return tokenizer
        return tokenizer.with_frame_tokenizer(fit_frame_tokenizer(video, data, seed).to_json())
    for key, value in {"frame_codes": 0, "size": existing.size, "patch": existing.patch, "fps": existing.fps}.items():
        if getattr(video, key) != value:
            raise UserError(f"video.{key} is {getattr(video, key)}, but the model's own frame tokenizer needs {value}.")
    return tokenizer


def _model_fields(video: VideoConfig, source: ModelSource, tokenizer: Tokenizer | None) -> dict[str, int]:
    """Returns the fields of config.json that give the model a vision head, and refuses a head of another size."""
    arch = source.arch
    codes = video.codes
    frame_codes = video.frame_codes or (video.size // video.patch) ** 2
    frame_tokenizer = FrameTokenizer.of(tokenizer) if tokenizer else None
    if frame_tokenizer:
        codes = len(frame_tokenizer.codebook)
    elif arch.vision_codes and not video.frame_codes:  # a plan has no tokenizer, and keeps the model's own sizes
        return {}
    model_codes = arch.vision_codes - END_TOKENS
    if arch.vision_codes and (model_codes, arch.frame_codes) != (codes, frame_codes):
        raise UserError(
            f"{source.name} has {model_codes} codes, {arch.frame_codes} a frame, but the data has {codes},"
            f" {frame_codes} a frame. Check video.codes and video.frame_codes."
        )
    return {"vision_vocab_size": codes + END_TOKENS, "vision_frame_codes": frame_codes}
