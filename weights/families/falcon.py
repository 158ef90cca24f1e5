"""Falcon, in its three forms.

    7B    one key-value head, a parallel block with one norm
    40B   grouped heads, a parallel block with two norms (one in Falcon2-11B)
    RW    a key and value for each head, a sequential block, ALiBi, biases

Their three orders of the fused QKV are one rule: for each key-value head, its queries, then its key, then its value.
"""

from typing import Literal

from ...layers.architecture import Architecture, Dropout
from ...layers.positions import alibi_slopes
from ..family import Family, Fields, Stored, Table


def tensors(arch: Architecture) -> Table:
    layer = "transformer.h.{layer}."
    two_norms = arch.block == "parallel_two_norms"
    qkv = Stored(("attention.q", "attention.k", "attention.v"), groups=arch.num_kv_heads)
    return {
        "transformer.word_embeddings": "embed",
        layer + ("ln_attn" if two_norms else "input_layernorm"): "attention_norm",
        layer + "self_attention.query_key_value": qkv,
        layer + "self_attention.dense": "attention.out",
        layer + ("ln_mlp" if two_norms else "post_attention_layernorm"): "mlp_norm",
        layer + "mlp.dense_h_to_4h": "mlp.up",
        layer + "mlp.dense_4h_to_h": "mlp.down",
        "transformer.ln_f": "norm",
        "lm_head": "head",
    }


def architecture(config: Fields) -> Architecture:
    hidden = config.size("n_embed" if config.get("n_embed", None) else "hidden_size")
    heads, positions = config.size("num_attention_heads"), config.size("max_position_embeddings", 2048)
    new_decoder = config.get("new_decoder_architecture", False)
    alibi, bias = config.get("alibi", False), config.get("bias", False)
    parallel = config.choice("parallel_attn", [True] if new_decoder else [True, False], True)
    if new_decoder:
        norms = config.choice("num_ln_in_parallel_attn", [1, 2], 2)
        kv_heads = config.size("num_kv_heads", heads)
    else:
        norms = config.choice("num_ln_in_parallel_attn", [1], 1)
        kv_heads = 1 if config.get("multi_query", True) else heads
    block: Literal["sequential", "parallel", "parallel_two_norms"] = "sequential"
    if parallel:
        block = "parallel" if norms == 1 else "parallel_two_norms"
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.size("ffn_hidden_size", 4 * hidden),
        num_layers=config.size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=hidden // heads,
        max_positions=positions,
        init_std=config.get("initializer_range", 0.02),
        dropout=Dropout(
            attention=config.rate("attention_dropout"),
            attention_output=config.rate("hidden_dropout" if parallel else "attention_dropout"),
            mlp_output=config.rate("hidden_dropout"),
            shared_mask=parallel,
        ),
        block=block,
        norm="layer",
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        norm_bias=True,
        activation=config.activation("activation", "gelu"),
        gated=False,
        mlp_bias=bias,
        qkv_bias=bias,
        out_bias=bias,
        ropes=() if alibi else (config.rope(positions),),
        # Falcon adds the bias before it scales the logits.
        alibi_slopes=alibi_slopes(heads, scale=(hidden // heads) ** -0.5) if alibi else (),
        tied=config.get("tie_word_embeddings", True),
    )


FAMILY = Family("falcon", "FalconForCausalLM", architecture, tensors)
