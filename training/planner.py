"""`--plan`: compiles the training step for a TPU slice, without the slice, the weights or the data."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ..inputs.packing import Shape
from ..inputs.shapes import Shapes, full_shape
from ..layers.decoder import Decoder
from ..layers.parameters import specs
from ..sharding import bytes_per_device, make_layout
from ..weights.hub import Unreachable, write_json
from ..weights.sources import open_preset
from . import memory
from .job import build_program, open_model, open_reference
from .program import Program
from .topologies import find_slice

log = logging.getLogger(__name__)


def plan(config: ConfigDict, topology: str) -> dict[str, Any]:
    """Plans the worst case, in which every sequence has `data.max_length` tokens and nothing is shared."""
    chip, devices = find_slice(topology)
    try:
        source = open_model(config)
    except Unreachable as error:
        if not config.model.preset:
            raise
        log.warning("%s\nPlanning with model.preset=%s instead.", error, config.model.preset)
        source = open_preset(config.model.preset)
    program = build_program(config, make_layout(config.mesh, devices), source, open_reference(config, source))

    packer, length = program.packer, config.data.max_length
    sequences = config.train.batch_size * program.objective.sequences
    per_microbatch = packer.rows * (packer.row_tokens // length) // program.objective.sequences
    microbatches = math.ceil(config.train.batch_size / per_microbatch)
    # The packer keeps an example in one row where it can, and an unforeseen row is padded to a spare shape.
    fullest = min(
        packer.row_tokens, length * program.objective.sequences * math.ceil(config.train.batch_size / packer.rows)
    )
    row_tokens = Shapes([], 1, packer.row_tokens, program.multiple).choose(Shape(fullest, 0, 0)).tokens
    log.info("Compiling for %s: %d microbatch(es) of %d × %d tokens.", topology, microbatches, packer.rows, row_tokens)

    peak, compiled = _peak(program, row_tokens)
    parts = memory.resident(program)
    result = {
        "topology": topology,
        "model": source.name,
        "mesh": dict(program.layout.mesh.shape),
        "attention": program.context.attention.kernel,
        "microbatches": microbatches,
        "row_tokens": row_tokens,
        "fits": compiled and peak <= chip.memory,
        "peak_bytes_per_device": peak,
        "limit_bytes_per_device": chip.memory,
        "bytes_per_device": parts | {"activations and temporaries": max(peak - sum(parts.values()), 0)},
        "flops_per_step": sequences * flops_per_sequence(program, length),
    }
    file = Path(config.run_dir).expanduser() / "plan.json"
    write_json(file, result)
    for name, size in result["bytes_per_device"].items():
        log.info("  %-28s %6.2f GB", name, size / 1e9)
    verdict = "It fits." if result["fits"] else f"It does not fit. {memory.advice(program)}"
    log.info("Peak memory per chip, by the compiler: %.2f GB of %.2f GB. %s", peak / 1e9, chip.memory / 1e9, verdict)
    log.info("%.3g FLOPs per step, with the %s kernel. Wrote %s.", result["flops_per_step"], result["attention"], file)
    return result


def flops_per_sequence(program: Program, length: int) -> int:
    """The model's own arithmetic, without recomputation. (The compiler's count has a scanned layer only once.)"""
    reference = program.reference.model if program.reference and not program.precomputes else None
    return 3 * _forward_flops(program.policy.model, length) + (_forward_flops(reference, length) if reference else 0)


def _forward_flops(model: Decoder, length: int) -> int:
    arch = model.arch
    sizes = {name: math.prod(spec.shape) for name, spec in specs(model.blocks).items() if spec.is_matrix}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    weights = sum(sizes.values()) - routed + (routed * arch.experts.active // arch.experts.count if arch.experts else 0)
    windows = [min(arch.windows[layer % len(arch.windows)] or length, length) for layer in range(arch.num_layers)]
    pairs = sum(window * length - window * (window - 1) // 2 for window in windows)
    return 2 * length * (weights + arch.vocab_size * arch.hidden_size) + 4 * pairs * arch.num_heads * arch.head_dim


def _peak(program: Program, row_tokens: int) -> tuple[int, bool]:
    """The most bytes on a device during any program that a step may run, and whether all of them compiled."""
    state, batch = program.state_like, program.batch_like(full_shape(row_tokens, program.multiple))
    reference = None if program.precomputes else program.reference_like
    scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=program.layout.sharding())
    programs = [  # each with what stays on the device beside its arguments
        (program.accumulate.lower(state.gradient, state.params, reference, batch), state.optimizer),
        (program.update.lower(state, scalar, scalar), reference),
    ]
    sizes = [(_compile(lowered), bytes_per_device(beside)) for lowered, beside in programs]
    return max(size + beside for (size, _), beside in sizes), all(compiled for (_, compiled), _ in sizes)


def _compile(lowered: jax.stages.Lowered) -> tuple[int, bool]:
    try:
        stats = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:  # the compiler refuses a program that is too large, and says how large
        if not (used := re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])(?= of \S+ hbm|\) exceeds)", str(error))):
            raise
        return int(float(used[1]) * 1024 ** ("KMGT".index(used[2]) + 1)), False
    assert stats is not None
    buffers = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return buffers + stats.temp_size_in_bytes + stats.generated_code_size_in_bytes, True
