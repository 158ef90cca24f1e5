"""How a model is computed, as opposed to what it is."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..configs.base import ModelConfig
from ..errors import UserError, check_choice
from ..kernels.choice import Needs, choose_attention, choose_matmul
from ..kernels.gpu import INTERPRETER, Gpu, read_tiles
from ..kernels.options import AttentionOptions
from ..sharding import Layout, divisors
from .architecture import NO_DROPOUT, Architecture, Dropout
from .weight import MatmulOptions

# What each remat policy keeps of a layer for the backward pass, beside its input. "none" keeps everything.
REMAT: dict[str, tuple[str, ...] | None] = {
    "none": None,
    "minimal": ("attention", "dense"),
    "keep_attention": ("attention",),
    "full": (),
}


@dataclasses.dataclass(frozen=True)
class Context:
    layout: Layout
    dtype: jnp.dtype
    attention: AttentionOptions
    remat: str
    head_chunk: int
    mlp_chunk: int = 0
    offload: bool = False
    pipeline_rows: int = 1  # that a device takes in one microbatch
    matmuls: Gpu | None = None  # where experts and quantized weights go through Triton's kernels
    dropout: Dropout = NO_DROPOUT  # applied to tokens that have tags, which in a job only those of a training step do

    @property
    def remat_policy(self) -> Callable[..., Any] | None:
        if (names := REMAT[self.remat]) is None:
            return None
        if not self.offload:
            return jax.checkpoint_policies.save_only_these_names(*names)
        return jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=(),
            names_which_can_be_offloaded=("layer_input", *names),
            offload_src="device",
            offload_dst="pinned_host",
        )

    def use(self, **fields: Any) -> MatmulOptions:
        return MatmulOptions(self.dtype, self.matmuls or self.layout.platform, self.layout)._replace(**fields)

    def kv_heads(self, arch: Architecture) -> int:
        """Where there are fewer key-value heads than shards, each is repeated until the shards divide them."""
        return math.lcm(arch.num_kv_heads, self.layout.shards("heads"))


def make_context(
    model: ModelConfig, arch: Architecture, layout: Layout, pipeline_rows: int = 0, dropout: Dropout = NO_DROPOUT
) -> Context:
    """Settles the `auto` values of the config's `model` section for the platform that `layout` is on."""
    accelerated, stages = layout.platform != "cpu", layout.shards("layers")
    check_choice("model.remat", model.remat, ["auto", *REMAT])
    if model.offload and model.remat == "none":
        raise UserError("model.offload moves what a remat policy saves. Set model.remat to another value than none.")
    experts = {"experts": (arch.experts.count, "experts")} if arch.experts else {}
    counts = {"heads": (arch.num_heads, "attention heads"), "layers": (max(map(len, arch.runs)), "layers"), **experts}
    for axis, (count, things) in counts.items():
        if count % layout.shards(axis):
            raise UserError(
                f"{layout.describe(axis)} does not divide the model's {count} {things}. Use {divisors(count)}."
            )
    dtype = jnp.dtype(model.dtype if model.dtype != "auto" else "bfloat16" if accelerated else "float32")
    tiles, ring = read_tiles(model.tiles), layout.mesh_axes("length")
    needs = Needs(
        head_dim=arch.head_dim,
        dtype=dtype,
        gpu=Gpu(layout.architecture if accelerated else INTERPRETER, tiles),
        runs=isinstance(layout.mesh, jax.sharding.Mesh) and not layout.emulated,
        blocks=(model.block_q, model.block_k),
        capped=arch.attention_cap is not None,
        alibi=bool(arch.alibi_slopes),
        ring=bool(ring),
        dropout=dropout.attention > 0,
    )
    # An emulated GPU's kernels are chosen as for the real one, and then run in the interpreter.
    gpu = Gpu(INTERPRETER, tiles) if layout.on_cpu else needs.gpu
    attention = AttentionOptions(
        kernel=choose_attention(model.attention, layout.platform, needs),
        scale=arch.scale,
        soft_cap=arch.attention_cap,
        dropout=dropout.attention,
        block_q=model.block_q,
        block_k=model.block_k,
        interpret=layout.on_cpu,
        ring=ring,
        gpu=gpu,
        platform=layout.platform,
    )
    return Context(
        layout=layout,
        dtype=dtype,
        attention=attention,
        remat=model.remat if model.remat != "auto" else "full" if accelerated else "minimal",
        head_chunk=model.head_chunk,
        mlp_chunk=model.mlp_chunk,
        offload=model.offload,
        pipeline_rows=(pipeline_rows or 2 * stages) if stages > 1 else 1,
        matmuls=gpu if choose_matmul(model.matmul, layout.platform, needs) else None,
        dropout=dropout,
    )
