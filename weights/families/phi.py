"""Phi-1, 1.5 and 2: a parallel block, RoPE on a part of each head, and biases everywhere, the head included."""

from ...layers.architecture import Architecture, Dropout
from ..family import Family, Fields
from . import llama

TENSORS = {
    "model.embed_tokens": "embed",
    "model.layers.{layer}.input_layernorm": "attention_norm",
    "model.layers.{layer}.self_attn.q_proj": "attention.q",
    "model.layers.{layer}.self_attn.k_proj": "attention.k",
    "model.layers.{layer}.self_attn.v_proj": "attention.v",
    "model.layers.{layer}.self_attn.q_layernorm": "attention.q_norm",
    "model.layers.{layer}.self_attn.k_layernorm": "attention.k_norm",
    "model.layers.{layer}.self_attn.dense": "attention.out",
    "model.layers.{layer}.mlp.fc1": "mlp.up",
    "model.layers.{layer}.mlp.fc2": "mlp.down",
    "model.final_layernorm": "norm",
    "lm_head": "head",
}


def architecture(config: Fields) -> Architecture:
    config.choice("tie_word_embeddings", [False], False)  # a tied head has no place for the bias
    return llama.architecture(
        config.with_defaults(hidden_act="gelu_new"),
        dropout=Dropout(
            attention=config.rate("attention_dropout"),
            embedding=config.rate("embd_pdrop"),
            attention_output=config.rate("resid_pdrop"),
            mlp_output=config.rate("resid_pdrop"),
        ),
        block="parallel",
        norm="layer",
        norm_eps=config.get("layer_norm_eps", 1e-5),
        qk_norm="shared" if config.get("qk_layernorm", False) else "none",
        gated=False,
        rope_fraction=config.rope_fields(0).get("partial_rotary_factor", 0.5),
        norm_bias=True,
        mlp_bias=True,
        qkv_bias=True,
        out_bias=True,
        head_bias=True,
    )


FAMILY = Family("phi", "PhiForCausalLM", architecture, TENSORS)
