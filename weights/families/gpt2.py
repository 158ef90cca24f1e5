"""GPT-2: learned positions, and matrices stored [in, out]."""

from ...layers.architecture import Architecture, Dropout
from ..family import Family, Fields, Stored, Table

TENSORS: Table = {
    "transformer.wte": "embed",
    "transformer.wpe": "positions",
    "transformer.h.{layer}.ln_1": "attention_norm",
    "transformer.h.{layer}.attn.c_attn": Stored(("attention.q", "attention.k", "attention.v"), transposed=True),
    "transformer.h.{layer}.attn.c_proj": Stored(("attention.out",), transposed=True),
    "transformer.h.{layer}.ln_2": "mlp_norm",
    "transformer.h.{layer}.mlp.c_fc": Stored(("mlp.up",), transposed=True),
    "transformer.h.{layer}.mlp.c_proj": Stored(("mlp.down",), transposed=True),
    "transformer.ln_f": "norm",
    "lm_head": "head",
}


def architecture(config: Fields) -> Architecture:
    config.choice("scale_attn_by_inverse_layer_idx", [False], False)
    config.choice("add_cross_attention", [False], False)
    hidden, heads = config.size("n_embd"), config.size("n_head")
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.size("n_inner", 4 * hidden),
        num_layers=config.size("n_layer"),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        max_positions=config.size("n_positions", 1024),
        init_std=config.get("initializer_range", 0.02),
        dropout=Dropout(
            attention=config.rate("attn_pdrop", 0.1),
            embedding=config.rate("embd_pdrop", 0.1),
            attention_output=config.rate("resid_pdrop", 0.1),
            mlp_output=config.rate("resid_pdrop", 0.1),
        ),
        norm="layer",
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        norm_bias=True,
        activation=config.activation("activation_function", "gelu_new"),
        gated=False,
        mlp_bias=True,
        qkv_bias=True,
        out_bias=True,
        attention_scale=None if config.get("scale_attn_weights", True) else 1.0,
        learned_positions=True,
        tied=config.get("tie_word_embeddings", True),
    )


FAMILY = Family("gpt2", "GPT2LMHeadModel", architecture, TENSORS, ignored=r".*\.attn\.(masked_)?bias")
