"""Phi-3, 3.5 and 4: Llama with fused projections and LongRoPE."""

from collections.abc import Mapping
from typing import Any

from ...layers.architecture import Architecture, Dropout
from ..family import Family, Fields, Stored, Table
from . import llama

TENSORS: Table = {
    "model.embed_tokens": "embed",
    "model.layers.{layer}.input_layernorm": "attention_norm",
    "model.layers.{layer}.self_attn.qkv_proj": Stored(("attention.q", "attention.k", "attention.v")),
    "model.layers.{layer}.self_attn.o_proj": "attention.out",
    "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
    "model.layers.{layer}.mlp.gate_up_proj": Stored(("mlp.gate", "mlp.up")),
    "model.layers.{layer}.mlp.down_proj": "mlp.down",
    "model.norm": "norm",
    "lm_head": "head",
}


def architecture(config: Fields) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = config.rope_fields(10000.0)
    if rope.get("rope_type") in ("su", "yarn"):  # LongRoPE's names in the first releases
        config = Fields({**config.values, "rope_scaling": {**rope.values, "rope_type": "longrope"}}, config.place)
    windows = (config.get("sliding_window", None),)
    residual = config.rate("resid_pdrop")  # transformers does not apply embd_pdrop
    dropout = Dropout(attention=config.rate("attention_dropout"), attention_output=residual, mlp_output=residual)
    return llama.architecture(
        config, windows=windows, dropout=dropout, rope_fraction=rope.get("partial_rotary_factor", 1.0)
    )


def export_fields(config: Mapping[str, Any], arch: Architecture) -> dict[str, Any]:
    """Returns LongRoPE's `rope_scaling` with exactly the three keys that transformers 4 accepts."""
    scaling = config.get("rope_scaling") or {}
    if arch.ropes[0].kind != "longrope" or scaling.keys() & {"factor", "attention_factor"}:
        return {}
    factors = {name: scaling[name] for name in ("short_factor", "long_factor")}
    return {"rope_scaling": {"type": "longrope", **factors}}


FAMILY = Family("phi3", "Phi3ForCausalLM", architecture, TENSORS, export_fields=export_fields)
