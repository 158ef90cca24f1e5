"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and optional windows in the upper layers."""

from typing import Any

from ...layers.architecture import Architecture
from ..family import Family, Fields
from . import llama


def window(config: Fields) -> int | None:
    """Returns the window of the layers that slide, or None if none do."""
    slides = config.get("use_sliding_window", False)
    return config.with_defaults(sliding_window=4096).get("sliding_window", None) if slides else None


def like_qwen(config: Fields, **differences: Any) -> Architecture:
    """Returns Llama's architecture with Qwen's windows and defaults, and with the fields `differences`."""
    windows = config.windows(window(config), lambda layer: layer >= config.get("max_window_layers", 28))
    config = config.with_defaults(max_position_embeddings=32768)
    return llama.architecture(config, **{"windows": windows, **differences})


def architecture(config: Fields) -> Architecture:
    return like_qwen(config, qkv_bias=True, out_bias=False)


FAMILY = Family("qwen2", "Qwen2ForCausalLM", architecture, llama.TENSORS)
