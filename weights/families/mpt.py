"""MPT: ALiBi, and no biases."""

from ...layers.architecture import Architecture, Dropout
from ...layers.positions import alibi_slopes
from ..family import Family, Fields, Stored, Table

TENSORS: Table = {
    "transformer.wte": "embed",
    "transformer.blocks.{layer}.norm_1": "attention_norm",
    "transformer.blocks.{layer}.attn.Wqkv": Stored(("attention.q", "attention.k", "attention.v")),
    "transformer.blocks.{layer}.attn.out_proj": "attention.out",
    "transformer.blocks.{layer}.norm_2": "mlp_norm",
    "transformer.blocks.{layer}.ffn.up_proj": "mlp.up",
    "transformer.blocks.{layer}.ffn.down_proj": "mlp.down",
    "transformer.norm_f": "norm",
    "lm_head": "head",
}
# Later releases of MosaicML's own code can vary these fields. transformers supports only these values.
_FIXED_ATTENTION_FIELDS = dict(
    attn_type="multihead_attention", alibi=True, rope=False, qk_ln=False, qk_gn=False, prefix_lm=False,
    sliding_window_size=-1, attn_logit_softcapping=None,
)  # fmt: skip


def architecture(config: Fields) -> Architecture:
    attention = config.section("attn_config")
    for name, value in _FIXED_ATTENTION_FIELDS.items():
        attention.choice(name, [value], value)
    config.choice("no_bias", [True], True)
    config.choice("logit_scale", [None], None)
    config.choice("final_logit_softcapping", [None], None)
    config.section("ffn_config").choice("ffn_act_fn", [None, {"name": "gelu", "approximate": "none"}], None)
    config.choice("norm_type", ["layernorm", "low_precision_layernorm"], "layernorm")
    hidden, heads = config.size("d_model"), config.size("n_heads")
    rate = attention.rate("attn_pdrop")  # transformers uses it throughout, and neither resid_pdrop nor emb_pdrop
    return Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.choice("expansion_ratio", [4], 4) * hidden,
        num_layers=config.size("n_layers"),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        max_positions=config.size("max_seq_len", 2048),
        init_std=config.get("initializer_range", 0.02),
        dropout=Dropout(attention=rate, attention_output=rate, mlp_output=rate),
        norm="layer",
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        activation="gelu",
        gated=False,
        clip_qkv=attention.get("clip_qkv", None) or None,
        attention_scale=attention.get("softmax_scale", None),
        alibi_slopes=alibi_slopes(heads, attention.get("alibi_bias_max", 8)),
        tied=config.get("tie_word_embeddings", True),
    )


FAMILY = Family("mpt", "MptForCausalLM", architecture, TENSORS)
