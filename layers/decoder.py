"""The one decoder."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from . import noise
from .architecture import Architecture, Experts
from .attention import NO_WINDOW, Attend, Attention, LayerData
from .context import Context
from .dense import Dense, Embedding, cast
from .head import Head
from .mlp import MLP, in_chunks
from .moe import MoE, Routing
from .norms import Norm
from .parameters import stack
from .pipeline import pipeline
from .positions import rotation
from .vision import Vision


class DecoderOutput(NamedTuple):
    hidden: jax.Array  # [batch, tokens, hidden]
    cache: Any  # as `attend` left it
    routing: Routing | None  # of the layers that have experts


class PerToken(NamedTuple):
    """What every layer needs to know of the tokens."""

    rotations: jax.Array | None  # cos and sin of each distinct RoPE: [batch, ropes, 2, tokens, 1, pairs]
    tag: jax.Array | None  # [batch, tokens]; see `Use`


class Block(nnx.Module):
    def __init__(self, arch: Architecture, experts: Experts | None):
        self.arch = arch
        self.attention_norm = Norm(arch)
        self.attention = Attention(arch)
        self.attention_post_norm = Norm(arch) if arch.post_norms else None
        self.mlp_norm = Norm(arch) if arch.block != "parallel" else None
        self.mlp = MoE(arch, experts) if experts else MLP(arch, arch.mlp_size)
        self.mlp_post_norm = Norm(arch) if arch.post_norms else None

    def __call__(self, x: jax.Array, layer: LayerData, attend: Attend, cache: Any, context: Context) -> DecoderOutput:
        def add(stream: jax.Array, branch: jax.Array, norm: Norm | None) -> jax.Array:
            return context.layout.constrain(stream + (branch if norm is None else norm(branch)), "batch", None, None)

        normed, rates = self.attention_norm(x), context.dropout
        attended, cache = self.attention(normed, layer, attend, cache, context)
        attended = noise.dropout(attended, rates.attention_output, layer.use, "attention_output")
        stream = add(x, attended, self.attention_post_norm)
        if self.mlp_norm is not None:
            normed = self.mlp_norm(stream if self.arch.block == "sequential" else x)

        def feed_forward(inputs: tuple[jax.Array, Any]) -> tuple[jax.Array, Routing | None]:
            x, use = inputs[0], layer.use._replace(tag=inputs[1])
            return self.mlp(x, context, use) if isinstance(self.mlp, MoE) else (self.mlp(x, context, use), None)

        mixed, routing = in_chunks(feed_forward, (normed, layer.use.tag), context.mlp_chunk)
        mask_name = "attention_output" if rates.shared_mask else "mlp_output"
        mixed = noise.dropout(mixed, rates.mlp_output, layer.use, mask_name)
        return DecoderOutput(add(stream, mixed, self.mlp_post_norm), cache, routing)


class Decoder(nnx.Module):
    """Built without weights; `parameters.bind` gives it some."""

    def __init__(self, arch: Architecture):
        self.arch = arch
        width, std = arch.hidden_size, arch.init_std
        self.embed = Embedding(arch.vocab_size, width, "vocab", std)
        self.positions = Embedding(arch.max_positions, width, None, std) if arch.learned_positions else None
        self.blocks = nnx.List([stack(Block(arch, arch.experts_in(run[0])), len(run), "layers") for run in arch.runs])
        self.norm = Norm(arch)
        has_head = not (arch.tied or arch.scores)
        self.head = Dense(width, arch.vocab_size, ("embed", "vocab"), std, arch.head_bias) if has_head else None
        self.score = Dense(width, 1, ("embed", None), std) if arch.scores else None
        self.vision = Vision(arch) if arch.vision_codes else None

    def __call__(
        self,
        tokens: jax.Array,  # [batch, tokens]
        position: jax.Array,  # [batch, tokens], within the token's sequence
        rope_length: jax.Array,  # [batch, tokens], `Architecture.rope_length` of that sequence
        attend: Attend,
        context: Context,
        cache: Any = None,
        tag: jax.Array | None = None,  # [batch, tokens]
    ) -> DecoderOutput:
        x, beside = self.begin(tokens, position, rope_length, context, tag)
        routings = []
        for run, blocks in zip(self.arch.runs, self.blocks, strict=True):
            stages = context.layout.shards("layers")
            runner = _run_in_stages if stages > 1 and len(run) % stages == 0 else run_layers
            x, cache, routing = runner(blocks, jnp.array(run), x, beside, attend, cache, context)
            routings += [] if routing is None else [routing]
        routing = jax.tree.map(lambda *runs: jnp.concatenate(runs), *routings) if routings else None
        return DecoderOutput(self.norm(x), cache, routing)

    def begin(
        self, tokens: jax.Array, position: jax.Array, rope_length: jax.Array, context: Context, tag: Any = None
    ) -> tuple[jax.Array, PerToken]:
        """The first layer's input."""
        arch, use = self.arch, context.use()
        x = self.embed(tokens, use) if self.vision is None else self.vision(tokens, self.embed, use)
        x *= arch.embed_scale
        if self.positions is not None:
            x += self.positions(position, use)
        x = noise.dropout(x, context.dropout.embedding, context.use(tag=tag), "embedding")
        rotations = [rotation(rope, arch.rope_dim, position, rope_length) for rope in dict.fromkeys(arch.ropes)]
        return context.layout.constrain(x, "batch", None, None), PerToken(
            jnp.stack(rotations, 1) if rotations else None, tag
        )

    def reward(self, hidden: jax.Array) -> jax.Array:
        """A reward model's score at each position, in float32."""
        assert self.score is not None
        weight = cast(self.score.weight.get_value()[0], hidden.dtype)  # as it is rounded where the model is served
        return jnp.sum(hidden.astype(jnp.float32) * weight.astype(jnp.float32), -1)

    def vision_head(self) -> Head:
        assert self.vision is not None
        return self.vision.output_head()

    def output_head(self) -> Head:
        assert self.score is None, "a reward model has no logits"
        if self.head is None:
            return Head(self.embed.weight.get_value(), None, self.arch)
        bias = None if self.head.bias is None else self.head.bias.get_value()
        return Head(self.head.weight.get_value(), bias, self.arch)


def run_layers(
    blocks: Block,
    numbers: jax.Array,
    x: jax.Array,
    beside: PerToken,
    attend: Attend,
    cache: Any,
    context: Context,
) -> DecoderOutput:
    """Scans stacked blocks, which are the model's layers `numbers`; a single number goes with one unstacked block.

    The cache is the carry, so it is not copied.
    """
    arch, policy = blocks.arch, context.remat_policy
    ropes = list(dict.fromkeys(arch.ropes))
    rope_of = jnp.array([ropes.index(rope) for rope in arch.ropes])
    windows = jnp.array([window or NO_WINDOW for window in arch.windows])

    def step(carry: tuple[jax.Array, Any], inputs: tuple[Block, jax.Array]) -> tuple[Any, Routing | None]:
        (x, cache), (block, number) = carry, inputs
        window = windows[number % len(windows)] if any(arch.windows) else None
        rope = rope_of[number % len(rope_of)] if len(ropes) > 1 else 0
        cos_sin = None if beside.rotations is None else beside.rotations[:, rope]
        layer = LayerData(number, window, cos_sin, context.use(tag=beside.tag, layer=number))
        x, cache, routing = block(checkpoint_name(x, "layer_input"), layer, attend, cache, context)
        return (x, cache), routing

    if not numbers.ndim:
        (x, cache), routing = step((x, cache), (blocks, numbers))
        return DecoderOutput(x, cache, routing)
    # A loop already keeps the compiler from merging recomputation with the forward pass; one layer makes no loop.
    body = step if policy is None else jax.checkpoint(step, policy=policy, prevent_cse=len(numbers) == 1)
    (x, cache), routing = jax.lax.scan(body, (x, cache), (blocks, numbers))
    return DecoderOutput(x, cache, routing)


def _run_in_stages(
    blocks: Block,
    numbers: jax.Array,
    x: jax.Array,
    beside: PerToken,
    attend: Attend,
    cache: Any,
    context: Context,
) -> DecoderOutput:
    assert cache is None, "serving has no pipeline"

    def stage(layers: tuple[Block, jax.Array], x: jax.Array, beside: Any) -> tuple[jax.Array, Routing | None]:
        x, _, routing = run_layers(*layers, x, beside[0], beside[1], None, context)
        return x, routing

    x, routing = pipeline(stage, (blocks, numbers), x, (beside, attend), context)
    return DecoderOutput(x, None, routing)
