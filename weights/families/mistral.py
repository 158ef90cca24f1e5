"""Mistral: Llama with a sliding window."""

from ...layers.architecture import Architecture
from ..family import Family, Fields
from . import llama


def architecture(config: Fields) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    config.choice("layer_types", [None], None)  # transformers reads such a config as another family's
    return llama.architecture(config, windows=(config.get("sliding_window", None),))


FAMILY = Family("mistral", "MistralForCausalLM", architecture, llama.TENSORS)
