"""Settles the config's `serve` section for a model and a machine."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...configs.base import MeshConfig
from ...errors import UserError
from ...kernels.quant_formats import Format
from ...layers.architecture import Architecture
from ...layers.context import Context, make_context
from ...layers.decoder import Decoder
from ...layers.parameters import Params
from ...layers.weight_plan import WeightPlan, describe_formats
from ...runtime import device_memory
from ...sharding import MESH_AXES, Layout, bytes_per_device, make_layout
from .config import EngineConfig
from .programs import Programs, cache_like
from .scheduler import Limits

log = logging.getLogger(__name__)
CPU_CACHE_BYTES = 2**30


class Sizing(NamedTuple):
    programs: Programs
    weights: Params  # their shapes, dtypes and shardings
    max_length: int


def size_engine(
    config: EngineConfig,
    arch: Architecture,
    real_tokens: int,
    devices: Sequence[jax.Device] | Layout,
    memory: int | None = None,
    formats: Mapping[str, Format] | None = None,
) -> Sizing:
    """`memory` is a device's bytes, for devices that cannot be asked."""
    layout = devices if isinstance(devices, Layout) else _layout(config.mesh, arch, devices)
    serve, model = config.serve, Decoder(arch)
    context, weights, cache_dtype = held_as(config, arch, layout, formats)
    on_cpu, size = layout.platform == "cpu", serve.page_size

    step_tokens = serve.step_tokens or max(256 if on_cpu else 2048, serve.max_sequences)
    sequences = serve.max_sequences or min(32 if on_cpu else 256, step_tokens)
    if sequences > step_tokens:
        raise UserError(
            f"serve.max_sequences={sequences} is more than serve.step_tokens={step_tokens}; each needs one."
        )
    if arch.learned_positions and serve.max_length > arch.max_positions:
        raise UserError(f"serve.max_length must be at most {arch.max_positions}, the model's last position.")

    if serve.max_length > arch.max_positions:
        log.warning("serve.max_length is past the %d positions that the model was made for.", arch.max_positions)

    memory, held = memory or device_memory(layout), bytes_per_device(weights)
    if memory is None and not serve.cache_bytes:
        raise UserError("This device does not tell its memory. Set serve.cache_bytes.")
    if memory is not None and held + serve.cache_bytes >= memory:
        raise UserError(
            f"The weights ({held / 1e9:.1f} GB a device) and the cache do not fit in {memory / 1e9:.1f} GB. Try"
            " --config.quant.weights=int8, more devices, or a lower serve.cache_bytes."
        )
    free = int(serve.cache_fraction * ((memory or 0) - held))
    budget = serve.cache_bytes or (min(free, CPU_CACHE_BYTES) if on_cpu else free)
    page_bytes = bytes_per_device(cache_like(model, context, 1, size, cache_dtype))
    longest = serve.max_length or arch.max_positions
    pages = min(budget // page_bytes, 1 + sequences * math.ceil(longest / size))
    tokens = max(pages - 1, 0) * size
    if tokens < max(serve.max_length, 2):
        raise UserError(
            f"A cache of {budget:,} bytes holds {tokens} tokens, and one sequence may have {longest}. Set"
            f" serve.cache_bytes to {page_bytes * (1 + math.ceil(longest / size))} or more, or lower serve.max_length."
        )
    log.info(
        "On %d %s device(s), in %s, with %s attention. The cache holds %d tokens (%.2f GB), and a sequence %d.",
        *(layout.mesh.size, layout.platform, context.dtype, context.attention.kernel),
        *(tokens, pages * page_bytes / 1e9, min(longest, tokens)),
    )
    if formats:
        log.info("%s", describe_formats(formats, context))
    limits = Limits(sequences, step_tokens, size, pages, serve.prefix_cache, serve.draft_tokens)
    return Sizing(Programs(model, context, limits, cache_dtype, real_tokens), weights, min(longest, tokens))


def held_as(
    config: EngineConfig, arch: Architecture, layout: Layout, formats: Mapping[str, Format] | None
) -> tuple[Context, Params, jnp.dtype]:
    """An engine's context; its weights' shapes, dtypes and shardings; and its cache's dtype."""
    if config.model.attention == "cudnn":
        raise UserError("model.attention=cudnn cannot read a paged cache, and so cannot generate. Use auto.")
    settings = dataclasses.replace(config.model, remat="none", offload=False, mlp_chunk=0)
    context = make_context(settings, arch, layout)
    stored = context.dtype if config.model.param_dtype == "auto" else jnp.dtype(config.model.param_dtype)
    weights = WeightPlan(quantized=formats or {}).like(Decoder(arch), layout, stored, jnp.float32)
    cache_dtype = context.dtype if config.serve.cache_dtype == "auto" else jnp.dtype(config.serve.cache_dtype)
    if config.quant.kv_cache != "none":
        if config.serve.cache_dtype != "auto":
            raise UserError("quant.kv_cache and serve.cache_dtype both say how the cache is stored. Set one of them.")
        cache_dtype = jnp.dtype({"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}[config.quant.kv_cache])
    return context, weights, cache_dtype


def _layout(mesh: MeshConfig, arch: Architecture, devices: Sequence[jax.Device]) -> Layout:
    """An engine is tensor-parallel only. By default it takes as many devices as the key-value heads divide among."""
    if others := [
        name for name in MESH_AXES if name != "tensor" and getattr(mesh, name) not in (1, -1 if name == "fsdp" else 1)
    ]:
        raise UserError(
            f"mesh.{others[0]} is for training. Serving splits over mesh.tensor; for more, run more servers."
        )
    count = mesh.tensor
    if count == -1 or (count == 1 and mesh.fsdp == -1):
        count = max(size for size in range(1, len(devices) + 1) if arch.num_kv_heads % size == 0)
    return make_layout(dict.fromkeys(MESH_AXES, 1) | {"tensor": count, "rules": mesh.rules}, devices[:count])
