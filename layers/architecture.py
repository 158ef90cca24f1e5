"""What a model is, apart from its weights. Nothing in `layers/` knows a family's name."""

import dataclasses
import itertools
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary positions and their scaling; `layers/positions.py` has the formulas."""

    base: float = 10000.0
    kind: Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope"] = "default"
    factor: float = 1.0
    original_length: int = 0
    # Rotations over the original length: pairs with fewer than `slow` are stretched, with more than `fast` kept.
    slow: float = 1.0
    fast: float = 32.0
    truncate: bool = True  # YaRN rounds its ramp's ends to whole pairs
    magnitude: float = 1.0  # multiplies cos and sin
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs, weighted by the largest entries of the router's softmax."""

    count: int
    active: int  # for each token
    size: int
    normalize: float | None = 1.0  # the p of the p-norm that the chosen weights are divided by
    shared_size: int = 0  # of an expert that every token goes through, behind a sigmoid gate
    dense_layers: tuple[int, ...] = ()  # these have a plain MLP


@dataclasses.dataclass(frozen=True)
class Dropout:
    """The noise that a model trains with. All but the jitter are shares of values that are dropped."""

    attention: float = 0.0  # of the weights, after the softmax
    embedding: float = 0.0
    attention_output: float = 0.0
    mlp_output: float = 0.0
    shared_mask: bool = False  # a parallel block drops from the sum of its two outputs
    router_jitter: float = 0.0  # the input of a mixture of experts is multiplied by noise within 1 ± this


NO_DROPOUT = Dropout()


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    init_std: float = 0.02
    dropout: Dropout = NO_DROPOUT  # as the config has it; `Context.dropout` is what a job applies

    # The block. "parallel" feeds attention and MLP from one norm, and "parallel_two_norms" from one each.
    block: Literal["sequential", "parallel", "parallel_two_norms"] = "sequential"
    post_norms: bool = False  # also normalise what attention and the MLP return
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    norm_offset: float = 0.0  # added to the stored scale
    activation: str = "silu"
    gated: bool = True
    mlp_bias: bool = False
    experts: Experts | None = None

    # Attention.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["none", "shared", "per_head"] = "none"
    clip_qkv: float | None = None
    attention_scale: float | None = None  # None is 1/√head_dim
    attention_cap: float | None = None
    windows: tuple[int | None, ...] = (None,)  # per layer, repeating

    # Positions.
    ropes: tuple[Rope, ...] = ()  # per layer, repeating; empty for no RoPE
    rope_fraction: float = 1.0  # of each head
    rope_interleaved: bool = False  # pairs are neighbours, not halves
    alibi_slopes: tuple[float, ...] = ()  # per head
    learned_positions: bool = False

    # The two ends.
    embed_scale: float = 1.0
    tied: bool = False
    head_bias: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None
    scores: bool = False  # a reward model: one number in place of the logits
    vision_codes: int = 0  # a second vocabulary, whose last two entries end a frame and a video
    frame_codes: int = 0  # in one frame

    @property
    def body(self) -> "Architecture":
        """The architecture without dropout, and without the heads that training may add or untie."""
        return dataclasses.replace(self, dropout=NO_DROPOUT, tied=False, scores=False, vision_codes=0, frame_codes=0)

    @property
    def scale(self) -> float:
        return self.attention_scale or self.head_dim**-0.5

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope_fraction)

    @property
    def runs(self) -> list[range]:
        """The layers, in runs whose weights have the same shapes. Each run is stacked and scanned."""
        groups = [list(group) for _, group in itertools.groupby(range(self.num_layers), self.experts_in)]
        return [range(group[0], group[-1] + 1) for group in groups]

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    def rope_length(self, length: int) -> int:
        """Stands for all sequence lengths with the same RoPE frequencies as `length`; only those may share a prefix."""
        for rope in self.ropes:
            if rope.kind == "dynamic":
                return max(length, rope.original_length)
            if rope.kind == "longrope":
                return rope.original_length + (length > rope.original_length)
        return 0
