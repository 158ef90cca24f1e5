"""A tiny model of every family and variant that transformers has."""

from tiny import SIZES, write_model

TOKENS = dict(vocab_size=384, bos_token_id=0, eos_token_id=2, pad_token_id=None)
ORIGINAL = 16  # the RoPE length before scaling, and twice the window: inputs are longer than both


def scaled(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **fields}}


_EXTENDED = dict(factor=4.0, original_max_position_embeddings=ORIGINAL)
_LLAMA3 = scaled("llama3", **_EXTENDED, low_freq_factor=1.0, high_freq_factor=2.0)
_YARN = scaled("yarn", **_EXTENDED, beta_fast=2.0)
_OTHER_YARN = scaled("yarn", **_EXTENDED, truncate=False, mscale=1.0, mscale_all_dim=0.5)
_BIASES = dict(attention_bias=True, mlp_bias=True)
_FALCON = dict(TOKENS, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
_MPT = dict(TOKENS, d_model=48, n_layers=2, max_seq_len=128)
_EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=16)
_GEMMA = dict(head_dim=16, query_pre_attn_scalar=24, sliding_window=8)
_SLIDING = dict(use_sliding_window=True, sliding_window=8)
_DBRX = dict(
    TOKENS, d_model=32, n_layers=2, n_heads=4, max_seq_len=128, **scaled("default"),
    attn_config=dict(kv_n_heads=2, clip_qkv=1.0, rope_theta=100.0),
    ffn_config=dict(ffn_hidden_size=24, moe_num_experts=4, moe_top_k=2),
)  # fmt: skip

# name: (model_type, fields, the sizes where they are not named as Llama's)
CASES = {
    "llama2": ("llama", dict(num_key_value_heads=4, **_BIASES, **scaled("linear", factor=2.0))),
    "llama3": ("llama", dict(tie_word_embeddings=True, head_dim=16, **_LLAMA3)),
    "llama-dynamic": ("llama", dict(max_position_embeddings=ORIGINAL, **scaled("dynamic", factor=2.0))),
    "mistral": ("mistral", dict(sliding_window=8)),
    "mixtral": ("mixtral", dict(num_local_experts=4, sliding_window=8)),
    "qwen2": ("qwen2", dict(**_SLIDING, max_window_layers=1, head_dim=16, **_YARN)),
    "qwen2-moe": (
        "qwen2_moe",
        dict(**_EXPERTS, **_SLIDING, shared_expert_intermediate_size=24, num_hidden_layers=3, mlp_only_layers=[0]),
    ),
    "qwen3": ("qwen3", dict(head_dim=16, **_OTHER_YARN)),
    "qwen3-moe": ("qwen3_moe", dict(**_EXPERTS, **_SLIDING, norm_topk_prob=True, decoder_sparse_step=2)),
    "falcon-7b": ("falcon", {}, _FALCON),
    "falcon-40b": ("falcon", dict(new_decoder_architecture=True, num_kv_heads=2), _FALCON),
    "falcon-11b": ("falcon", dict(new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1), _FALCON),
    "falcon-rw": ("falcon", dict(alibi=True, bias=True, multi_query=False, parallel_attn=False), _FALCON),
    "phi2": ("phi", dict(qk_layernorm=True)),
    "phi3": (
        "phi3",
        dict(
            sliding_window=8, head_dim=16, original_max_position_embeddings=ORIGINAL,
            **scaled("longrope", partial_rotary_factor=0.5, short_factor=[1, 1.2, 1.5, 2], long_factor=[1.5, 3, 5, 8]),
        ),
    ),
    "cohere": ("cohere", dict(use_qk_norm=True, logit_scale=0.5, **scaled("default"))),
    "dbrx": ("dbrx", {}, _DBRX),
    "mpt": ("mpt", dict(n_heads=6, attn_config=dict(clip_qkv=1.0, softmax_scale=0.5)), _MPT),
    "gemma2": ("gemma2", dict(**_GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)),
    "gemma3": (
        "gemma3_text",
        dict(
            **_GEMMA, num_hidden_layers=3, layer_types=["sliding_attention", "full_attention", "sliding_attention"],
            rope_parameters=dict(
                sliding_attention=dict(rope_type="default", rope_theta=50.0),
                full_attention=dict(rope_type="linear", rope_theta=500.0, factor=4.0),
            ),
        ),
    ),
    "gpt2": ("gpt2", {}, dict(TOKENS, n_embd=32, n_layer=2, n_head=4, n_positions=128)),
}  # fmt: skip


def write_case(folder, name):
    model_type, fields, *sizes = CASES[name]
    return write_model(folder, model_type, sizes=sizes[0] if sizes else SIZES, **fields)
