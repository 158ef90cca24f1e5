"""A description of a model, apart from its weights. Each family in `weights/families/` makes one from a config.json.

Nothing in `layers/` knows a family's name. The fields' names are stored in run folders and converted models.
"""

import dataclasses
import itertools
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embeddings, and their scaling to a longer context. `layers/positions.py` has the formulas."""

    base: float = 10000.0  # θ
    kind: Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope"] = "default"
    factor: float = 1.0  # by which the context is made longer
    original_length: int = 0  # the context before that
    # For yarn and llama3: a pair of channels that rotates fewer than `slow` times over the original length is slowed
    # down by `factor`, one that rotates more than `fast` times is unchanged, and those in between are blended.
    slow: float = 1.0
    fast: float = 32.0
    truncate: bool = True  # for yarn: the ends of that ramp are rounded to whole pairs
    magnitude: float = 1.0  # multiplies the cosines and sines
    short_factors: tuple[float, ...] = ()  # for longrope: each pair's factor, in sequences up to the original length
    long_factors: tuple[float, ...] = ()  # and in longer ones


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs, weighted by the largest entries of the router's softmax."""

    count: int
    active: int  # the number of experts that each token goes through: the k of top-k
    size: int  # the hidden units of one expert
    normalize: float | None = 1.0  # the chosen experts' weights are divided by their p-norm with this p, if it is set
    shared_size: int = 0  # the hidden units of an expert that every token goes through, behind a sigmoid gate
    dense_layers: tuple[int, ...] = ()  # the indices of the layers that have a plain MLP instead


@dataclasses.dataclass(frozen=True)
class Dropout:
    """The noise that a model trains with. Each rate is the share of the values that are dropped."""

    attention: float = 0.0  # of the attention weights, after the softmax
    embedding: float = 0.0
    attention_output: float = 0.0
    mlp_output: float = 0.0
    shared_mask: bool = False  # both outputs have the same mask, as in a parallel block that drops from their sum
    router_jitter: float = 0.0  # the input of a mixture of experts is multiplied by noise within 1 ± this


NO_DROPOUT = Dropout()


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything that tells one decoder-only transformer from another."""

    vocab_size: int
    hidden_size: int
    mlp_size: int  # the hidden units of a plain MLP
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    init_std: float = 0.02  # of the matrices' random initialization
    dropout: Dropout = NO_DROPOUT  # as the model's config.json has it; `Context.dropout` is what a job applies

    # The block. In a "sequential" one, the MLP reads the residual stream after attention. In the others, both read the
    # block's input: through the same norm in "parallel", and through a norm each in "parallel_two_norms".
    block: Literal["sequential", "parallel", "parallel_two_norms"] = "sequential"
    post_norms: bool = False  # the outputs of attention and the MLP are normalized too
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    norm_offset: float = 0.0  # is added to a norm's stored weight
    activation: str = "silu"  # a key of `mlp.ACTIVATIONS`
    gated: bool = True  # the MLP has a gate, as in SwiGLU
    mlp_bias: bool = False
    experts: Experts | None = None

    # Attention.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["none", "shared", "per_head"] = "none"  # whether all heads share the norm's weight
    clip_qkv: float | None = None  # queries, keys and values are clipped to ± this
    attention_scale: float | None = None  # multiplies q·k; None means 1/√head_dim
    attention_cap: float | None = None  # the soft cap of attention's logits: cap · tanh(logit / cap)
    windows: tuple[int | None, ...] = (None,)  # each layer's sliding window, or None; the pattern repeats

    # Positions.
    ropes: tuple[Rope, ...] = ()  # each layer's RoPE; the pattern repeats. Empty for a model without RoPE
    rope_fraction: float = 1.0  # the share of each head's channels that rotate
    rope_interleaved: bool = False  # a channel is paired with its neighbour, instead of one in the other half
    alibi_slopes: tuple[float, ...] = ()  # one for each head, or none
    learned_positions: bool = False

    # The embedding and the head.
    embed_scale: float = 1.0  # multiplies the embeddings
    tied: bool = False  # the head uses the embedding's weight
    head_bias: bool = False
    logit_scale: float = 1.0  # multiplies the logits
    logit_cap: float | None = None  # the soft cap of the logits, applied after the scale
    scores: bool = False  # it is a reward model, which gives one number in place of the logits
    vision_codes: int = 0  # the size of a video model's second vocabulary, whose last two ids end a frame and a video
    frame_codes: int = 0  # the number of codes in one frame

    @property
    def backbone(self) -> "Architecture":
        """The architecture without dropout, and without the heads that training may add or untie."""
        return dataclasses.replace(self, dropout=NO_DROPOUT, tied=False, scores=False, vision_codes=0, frame_codes=0)

    @property
    def scale(self) -> float:
        """The factor of q·k in attention."""
        return self.attention_scale or self.head_dim**-0.5

    @property
    def rope_dim(self) -> int:
        """The number of channels of each head that rotate."""
        return int(self.head_dim * self.rope_fraction)

    @property
    def layer_stacks(self) -> list[range]:
        """The layers' indices, in ranges whose weights have the same shapes. Each range is stacked and scanned.

        There is more than one only if some layers have experts and others do not. Stack n's weights are "blocks.n.…".
        """
        groups = [list(group) for _, group in itertools.groupby(range(self.num_layers), key=self.experts_in)]
        return [range(group[0], group[-1] + 1) for group in groups]

    def experts_in(self, layer: int) -> Experts | None:
        """Returns the experts of the layer with this index, or None if it has a plain MLP."""
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    def rope_length(self, length: int) -> int:
        """Returns one length that represents all sequence lengths with the same RoPE frequencies as `length`.

        Two sequences may share a prefix only if it is equal for both. It is 0 if the frequencies are always the same.
        """
        for rope in self.ropes:
            if rope.kind == "dynamic":
                return max(length, rope.original_length)
            if rope.kind == "longrope":
                return rope.original_length + (length > rope.original_length)
        return 0
