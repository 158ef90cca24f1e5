"""How a model is computed, as opposed to what it is."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ..errors import UserError, check_choice
from ..kernels.attention import AttentionOptions, choose_kernel
from ..sharding import Layout
from .architecture import Architecture

# What each remat policy keeps of a layer for the backward pass, beside its input. "none" keeps everything.
REMAT: dict[str, Callable[..., Any] | None] = {
    "none": None,
    "minimal": jax.checkpoint_policies.save_only_these_names("attention", "dense"),
    "keep_attention": jax.checkpoint_policies.save_only_these_names("attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclasses.dataclass(frozen=True)
class Context:
    layout: Layout
    dtype: jnp.dtype
    attention: AttentionOptions
    remat: str
    head_chunk: int


def make_context(model: ConfigDict, arch: Architecture, layout: Layout) -> Context:
    """Settles the `auto` values of the config's `model` section for the platform that `layout` is on."""
    on_cpu = layout.platform == "cpu"
    check_choice("model.remat", model.remat, ["auto", *REMAT])
    shards = layout.shards("heads")
    if arch.num_kv_heads % shards:
        fits = [str(size) for size in range(1, arch.num_kv_heads + 1) if arch.num_kv_heads % size == 0]
        raise UserError(
            f"mesh.tensor={shards} does not divide the model's {arch.num_kv_heads} key-value heads."
            f" Use {' or '.join(fits)}."
        )
    kernel = choose_kernel(model.attention, layout.platform, arch.head_dim)
    return Context(
        layout=layout,
        dtype=jnp.dtype(model.dtype if model.dtype != "auto" else "float32" if on_cpu else "bfloat16"),
        attention=AttentionOptions(kernel, arch.scale, arch.attention_cap, model.block_q, model.block_k, on_cpu),
        remat=model.remat if model.remat != "auto" else "minimal" if on_cpu else "full",
        head_chunk=model.head_chunk,
    )
