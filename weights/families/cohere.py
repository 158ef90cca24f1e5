"""Command R: a parallel block, LayerNorm without bias, interleaved RoPE, scaled logits; in R+, a QK norm per head."""

from ...layers.architecture import Architecture
from ..family import Family, Fields
from . import llama, qwen3


def architecture(config: Fields) -> Architecture:
    return llama.architecture(
        config.with_defaults(max_position_embeddings=8192, tie_word_embeddings=True),
        rope_base=500000.0,
        block="parallel",
        norm="layer",
        norm_eps=config.get("layer_norm_eps", 1e-5),
        qk_norm="per_head" if config.get("use_qk_norm", False) else "none",
        rope_interleaved=True,
        logit_scale=config.get("logit_scale", 0.0625),
    )


FAMILY = Family("cohere", "CohereForCausalLM", architecture, qwen3.TENSORS, classifier="")
