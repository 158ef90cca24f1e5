"""The decoder-only transformer, which is the same class for every model family. Start reading `layers/` here.

    tokens -> embedding -> num_layers × Block(attention, MLP or MoE) -> final norm -> hidden states

The decoder stops at the hidden states, and `head.py` turns them into log-probabilities or logits. Modules are built
without weights, and `parameters.bind` puts a dictionary of them in. A module's attribute names are its weights' names.

In the shapes, "batch" counts rows, and "tokens" the tokens of a row, into which many sequences may be packed.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from . import noise
from .architecture import Architecture, Experts, Rope
from .attention import NO_WINDOW, Attend, Attention, LayerData
from .context import Context
from .dense import Dense, Embedding
from .head import Head
from .matmul import cast
from .mlp import MLP, in_chunks
from .moe import MoE, Routing
from .norms import Norm
from .parameters import stack
from .pipeline import pipeline
from .positions import rope_cos_sin
from .vision import Vision
from .weight import MatmulOptions


class DecoderOutput(NamedTuple):
    hidden: jax.Array  # [batch, tokens, hidden]
    cache: Any  # the KV cache as `attend` has updated it; None in training
    routing: Routing | None  # the routers' decisions; None if no layer has experts


class TokenMetadata(NamedTuple):
    """What every layer needs to know about the tokens, apart from their hidden states."""

    cos_sin: jax.Array | None  # float32 [batch, ropes, 2, tokens, 1, rope_dim / 2], for each distinct `Rope`
    noise_seeds: jax.Array | None  # uint32 [batch, tokens], in training
    adapter_ids: jax.Array | None  # uint32 [batch, tokens], in serving


class Block(nnx.Module):
    """One layer: attention and a feed-forward network, each behind a norm and added to the residual stream."""

    def __init__(self, arch: Architecture, experts: Experts | None):
        self.arch = arch
        self.attention_norm = Norm(arch)
        self.attention = Attention(arch)
        self.attention_post_norm = Norm(arch) if arch.post_norms else None
        self.mlp_norm = Norm(arch) if arch.block != "parallel" else None
        self.mlp = MoE(arch, experts) if experts else MLP(arch, arch.mlp_size)
        self.mlp_post_norm = Norm(arch) if arch.post_norms else None

    def __call__(self, x: jax.Array, layer: LayerData, attend: Attend, cache: Any, context: Context) -> DecoderOutput:
        """Maps x [batch, tokens, hidden] to hidden states of the same shape."""
        rates, options = context.dropout, layer.matmul_options

        def add_to_residual(residual: jax.Array, branch: jax.Array, post_norm: Norm | None) -> jax.Array:
            if post_norm is not None:
                branch = post_norm(branch)
            return context.layout.constrain(residual + branch, "batch", None, None)

        attention_input = self.attention_norm(x)
        attention_output, cache = self.attention(attention_input, layer, attend, cache, context)
        attention_output = noise.dropout(attention_output, rates.attention_output, options, "attention_output")
        residual = add_to_residual(x, attention_output, self.attention_post_norm)

        if self.mlp_norm is None:  # a parallel block with one norm
            mlp_input = attention_input
        else:
            mlp_input = self.mlp_norm(residual if self.arch.block == "sequential" else x)
        mlp_output, routing = self._feed_forward(mlp_input, context, options)
        mask_name = "attention_output" if rates.shared_mask else "mlp_output"
        mlp_output = noise.dropout(mlp_output, rates.mlp_output, options, mask_name)
        residual = add_to_residual(residual, mlp_output, self.mlp_post_norm)
        return DecoderOutput(hidden=residual, cache=cache, routing=routing)

    def _feed_forward(self, x: jax.Array, context: Context, options: MatmulOptions) -> tuple[jax.Array, Routing | None]:
        """Runs the MLP or the experts on x [batch, tokens, hidden], `context.mlp_chunk` tokens at a time."""

        def on_chunk(inputs: tuple[jax.Array, Any, Any]) -> tuple[jax.Array, Routing | None]:
            chunk, noise_seeds, adapter_ids = inputs
            chunk_options = options._replace(noise_seeds=noise_seeds, adapter_ids=adapter_ids)
            if isinstance(self.mlp, MoE):
                return self.mlp(chunk, context, chunk_options)
            return self.mlp(chunk, context, chunk_options), None

        return in_chunks(on_chunk, (x, options.noise_seeds, options.adapter_ids), context.mlp_chunk)


class Decoder(nnx.Module):
    """The whole model. For each of `arch.layer_stacks`, `blocks` has one `Block` whose weights are [layers, ...]."""

    def __init__(self, arch: Architecture):
        self.arch = arch
        width, std = arch.hidden_size, arch.init_std
        self.embed = Embedding(arch.vocab_size, width, axis="vocab", std=std)
        self.positions = Embedding(arch.max_positions, width, axis=None, std=std) if arch.learned_positions else None
        self.blocks = nnx.List(
            [stack(Block(arch, arch.experts_in(layers[0])), len(layers), "layers") for layers in arch.layer_stacks]
        )
        self.norm = Norm(arch)
        has_head = not (arch.tied or arch.scores)
        self.head = Dense(width, arch.vocab_size, ("embed", "vocab"), std, bias=arch.head_bias) if has_head else None
        self.score = Dense(width, 1, ("embed", None), std) if arch.scores else None
        self.vision = Vision(arch) if arch.vision_codes else None

    def __call__(
        self,
        tokens: jax.Array,
        position: jax.Array,
        rope_length: jax.Array,
        attend: Attend,
        context: Context,
        cache: Any = None,
        *,
        noise_seeds: jax.Array | None = None,
    ) -> DecoderOutput:
        """Runs all layers and the final norm.

        Args:
            tokens: int32 [batch, tokens], the ids.
            position: int32 [batch, tokens], each token's index in its own sequence.
            rope_length: int32 [batch, tokens], `Architecture.rope_length` of each token's sequence.
            attend: The attention kernel with its mask, such as the result of `attend_in_rows`.
            context: How to compute.
            cache: Any pytree, which is handed from each layer's `attend` to the next.
            noise_seeds: uint32 [batch, tokens]. They turn on dropout and stochastic rounding; see noise.py.

        Returns:
            The hidden states [batch, tokens, hidden], the cache, and the routing of all layers that have experts.
        """
        x, metadata = self.embed_inputs(tokens, position, rope_length, context, noise_seeds=noise_seeds)
        stages = context.layout.shards("layers")
        routings = []
        for layers, blocks in zip(self.arch.layer_stacks, self.blocks, strict=True):
            run = _run_pipelined if stages > 1 and len(layers) % stages == 0 else run_layers
            x, cache, routing = run(blocks, jnp.array(layers), x, metadata, attend, cache, context)
            if routing is not None:
                routings.append(routing)
        routing = jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *routings) if routings else None
        return DecoderOutput(hidden=self.norm(x), cache=cache, routing=routing)

    def embed_inputs(
        self,
        tokens: jax.Array,
        position: jax.Array,
        rope_length: jax.Array,
        context: Context,
        *,
        noise_seeds: jax.Array | None = None,
        adapter_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, TokenMetadata]:
        """Returns the first layer's input [batch, tokens, hidden], and the metadata for `run_layers`.

        All arrays are [batch, tokens], as in `__call__`. With `adapter_ids`, serving gives each token its own adapter.
        """
        arch, options = self.arch, context.matmul_options(noise_seeds=noise_seeds)
        x = self.embed(tokens, options) if self.vision is None else self.vision(tokens, self.embed, options)
        x *= arch.embed_scale
        if self.positions is not None:
            x += self.positions(position, options)
        x = noise.dropout(x, context.dropout.embedding, options, "embedding")

        per_rope = [rope_cos_sin(rope, arch.rope_dim, position, rope_length) for rope in _distinct_ropes(arch)]
        x = context.layout.constrain(x, "batch", None, None)
        cos_sin = jnp.stack(per_rope, axis=1) if per_rope else None
        return x, TokenMetadata(cos_sin=cos_sin, noise_seeds=noise_seeds, adapter_ids=adapter_ids)

    def output_head(self) -> Head:
        """Returns the head that gives the text's logits. In a model with tied weights, it holds the embedding."""
        assert self.score is None, "a reward model has no logits"
        if self.head is None:
            return Head(weight=self.embed.weight.get_value(), bias=None, arch=self.arch)
        bias = None if self.head.bias is None else self.head.bias.get_value()
        return Head(weight=self.head.weight.get_value(), bias=bias, arch=self.arch)

    def vision_head(self) -> Head:
        """Returns the head that gives the logits of a video model's frame codes."""
        assert self.vision is not None
        return self.vision.output_head()

    def reward(self, hidden: jax.Array) -> jax.Array:
        """Maps a reward model's hidden states [..., hidden] to its scores, as float32 [...]."""
        assert self.score is not None
        weight = cast(self.score.weight.get_value()[0], hidden.dtype)  # rounded as it is when the model is served
        return jnp.sum(hidden.astype(jnp.float32) * weight.astype(jnp.float32), axis=-1)


def run_layers(
    blocks: Block,
    numbers: jax.Array,
    x: jax.Array,
    metadata: TokenMetadata,
    attend: Attend,
    cache: Any,
    context: Context,
) -> DecoderOutput:
    """Runs a stack of blocks on x [batch, tokens, hidden] with `lax.scan`, and rematerializes each by the context.

    `numbers` is int32 [layers], the blocks' indices in the model. If it is a scalar, `blocks` is one unstacked block.
    """
    arch, policy = blocks.arch, context.remat_policy
    ropes = _distinct_ropes(arch)
    rope_indices = jnp.array([ropes.index(rope) for rope in arch.ropes])
    windows = jnp.array([window or NO_WINDOW for window in arch.windows])

    # The cache is part of the carry, because a scan would copy it as an input and an output.
    def run_layer(carry: tuple[jax.Array, Any], inputs: tuple[Block, jax.Array]) -> tuple[Any, Routing | None]:
        x, cache = carry
        block, number = inputs
        window = windows[number % len(windows)] if any(arch.windows) else None
        rope_index = rope_indices[number % len(rope_indices)] if len(ropes) > 1 else 0
        layer = LayerData(
            number=number,
            window=window,
            cos_sin=None if metadata.cos_sin is None else metadata.cos_sin[:, rope_index],
            matmul_options=context.matmul_options(
                noise_seeds=metadata.noise_seeds, adapter_ids=metadata.adapter_ids, layer=number
            ),
        )
        x, cache, routing = block(checkpoint_name(x, "layer_input"), layer, attend, cache, context)
        return (x, cache), routing

    if numbers.ndim == 0:
        (x, cache), routing = run_layer((x, cache), (blocks, numbers))
        return DecoderOutput(hidden=x, cache=cache, routing=routing)
    # A loop already keeps the compiler from merging recomputation with the forward pass, but one layer makes no loop.
    body = run_layer if policy is None else jax.checkpoint(run_layer, policy=policy, prevent_cse=len(numbers) == 1)
    (x, cache), routing = jax.lax.scan(body, (x, cache), (blocks, numbers))
    return DecoderOutput(hidden=x, cache=cache, routing=routing)


def _run_pipelined(
    blocks: Block,
    numbers: jax.Array,
    x: jax.Array,
    metadata: TokenMetadata,
    attend: Attend,
    cache: Any,
    context: Context,
) -> DecoderOutput:
    """Computes the same as `run_layers`, with the layers divided among the stages of a pipeline."""
    assert cache is None, "serving has no pipeline"

    def run_stage(layers: tuple[Block, jax.Array], x: jax.Array, row_inputs: Any) -> tuple[jax.Array, Routing | None]:
        stage_blocks, stage_numbers = layers
        row_metadata, row_attend = row_inputs
        output = run_layers(stage_blocks, stage_numbers, x, row_metadata, row_attend, cache=None, context=context)
        return output.hidden, output.routing

    x, routing = pipeline(run_stage, layers=(blocks, numbers), x=x, row_inputs=(metadata, attend), context=context)
    return DecoderOutput(hidden=x, cache=None, routing=routing)


def _distinct_ropes(arch: Architecture) -> list[Rope]:
    """Returns each of the layers' kinds of RoPE once, in the order of `TokenMetadata.cos_sin`."""
    return list(dict.fromkeys(arch.ropes))
