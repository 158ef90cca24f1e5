"""A quick estimate of a job's memory, to refuse one that cannot fit before anything large is downloaded."""

from typing import Any

import jax

from ..errors import UserError
from ..runtime import device_memory
from ..sharding import bytes_per_device
from .program import Program


def on_chip(tree: Any) -> int:
    """Bytes per device, without the arrays that are offloaded to the host."""
    return bytes_per_device([each for each in jax.tree.leaves(tree) if each.sharding.memory_kind != "pinned_host"])


def resident(program: Program) -> dict[str, int]:
    """Bytes per device that a step holds whatever its batch."""
    return {
        "weights": bytes_per_device((program.abstract_state.params, program.abstract_state.frozen.policy)),
        "optimizer": on_chip(program.abstract_state.optimizer),
        "gradients": bytes_per_device(program.abstract_state.gradient),
        "reference": bytes_per_device(program.abstract_state.frozen.reference),
        **program.other_bytes,
    }


def layer_products(program: Program) -> float:
    """The values that one layer's matmuls and attention yield on a device, per token."""
    arch, layout = program.policy.model.arch, program.layout
    units = arch.experts.active * arch.experts.size + arch.experts.shared_size if arch.experts else arch.mlp_size
    attention = 2 * (arch.num_heads + arch.num_kv_heads) * arch.head_dim / layout.shards("heads")
    return attention + (1 + arch.gated) * units / layout.shards("mlp") + arch.hidden_size


def saved_activations(program: Program, tokens: int) -> int:
    """A lower bound on the bytes per device that pieces of `tokens` keep for the backward pass.

    With `model.offload` they are in the host's memory.
    """
    arch, context, stages = program.policy.model.arch, program.context, program.layout.shards("layers")
    attended = arch.num_heads * arch.head_dim / context.layout.shards("heads")
    kept = {"full": 0, "keep_attention": attended}.get(context.remat, layer_products(program))
    turns = context.pipeline_rows + stages - 1
    return int(turns * tokens * arch.num_layers / stages * (arch.hidden_size + kept) * context.dtype.itemsize)


def advice(program: Program) -> str:
    options = ["more devices (try --plan=v6e-8)", "a smaller model.source"]
    if not program.policy.weight_plan.quantized:
        options.append("--config.lora.rank=16, which trains an adapter, and then --config.quant.weights=nf4")
    if program.objective.group:
        options.append("a lower serve.max_sequences or serve.cache_bytes, for the engine that writes the rollouts")
    if program.objective.has_teacher:
        options.append("--config.objective.teacher_quant=int8")
    if program.abstract_state.frozen.reference and "precompute_reference" in program.objective.keys:
        options.append("--config.objective.precompute_reference=true, which keeps no reference model in memory")
    if program.layout.on_cpu and program.layout.mesh.size > 1:
        options.append("JAX_NUM_CPU_DEVICES=1, since every virtual device holds a microbatch")
    if program.context.remat != "full":
        options.append("--config.model.remat=full")
    options.append("a lower train.microbatch_tokens and data.max_length")
    return "Try:" + "".join(f"\n  - {option}" for option in options)


def check_fit(program: Program, tokens: int = 0) -> None:
    devices = program.layout.mesh.devices
    limit = device_memory(program.layout)
    parts = resident(program) | {"activations": 0 if program.context.offload else saved_activations(program, tokens)}
    if limit is not None and sum(parts.values()) > limit:
        listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size)
        raise UserError(
            f"This job does not fit: it needs at least {sum(parts.values()) / 1e9:.1f} GB of memory per device"
            f" ({listed}), and each of the {devices.size} {program.layout.platform} device(s) here has"
            f" {limit / 1e9:.1f} GB.\n{advice(program)}"
        )
