"""Published model sizes, in the form of Hugging Face's `config.json`."""

from typing import Any


def _sizes(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, positions: int) -> dict[str, int]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
    }


_LLAMA_3_1 = dict(
    model_type="llama",
    rms_norm_eps=1e-5,
    rope_theta=500000.0,
    rope_scaling=dict(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
    ),
)
_SMOLLM2 = dict(model_type="llama", rms_norm_eps=1e-5, rope_theta=100000.0, tie_word_embeddings=True)

PRESETS: dict[str, dict[str, Any]] = {
    "smollm2-135m": dict(_SMOLLM2, **_sizes(49152, 576, 1536, 30, 9, 3, 8192)),
    "llama3.1-8b": dict(_LLAMA_3_1, **_sizes(128256, 4096, 14336, 32, 32, 8, 131072)),
}
