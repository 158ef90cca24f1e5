"""`--plan`: a step's memory, work and traffic on a TPU slice or on GPUs, without them, the weights or the data."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from .. import storage
from ..configs.base import Config
from ..training import memory
from ..training.models import Models, models_for, open_model
from ..training.objective import make_objective
from ..training.program import Program
from ..training.program_builder import build_program
from ..training.reporting.flops import flops_per_sequence
from ..weights.converted import stored_arrays
from ..weights.hub import Unreachable, write_json
from ..weights.sources import open_preset
from .compilation import compile_and_read, gathered_whole
from .estimate import Estimate, Estimator
from .topologies import Topology, find_topology

log = logging.getLogger(__name__)

Plan = dict[str, Any]  # docs/planning.md describes the fields


def plan(config: Config, name: str) -> Plan:
    topology = find_topology(name)
    models = open_sources(config)
    program = build_program(config, topology.layout(config.mesh.to_dict()), models)
    result = make_plan(program, topology, models.source.name, config.data.max_length)
    report(config.run_dir, result)
    if not result["fits"]:
        log.info("%s\n--autofit searches the mesh, remat and the microbatch's size.", memory.advice(program))
    return result


def open_sources(config: Config) -> Models:
    """The model and its reference. A plan needs only their sizes, so the preset serves for a source out of reach."""
    try:
        source = open_model(config.model, config.tokenizer)
    except Unreachable as error:
        if not config.model.preset:
            raise
        log.warning("%s\nPlanning with model.preset=%s instead.", error, config.model.preset)
        source = open_preset(config.model.preset, config.model.fields)
    return models_for(config.objective, make_objective(config), source, None)


def make_estimator(program: Program, topology: Topology, length: int) -> Callable[[Program], Estimate]:
    """Returns an Estimator that also knows of chips without tensor cores for the program's dtype."""
    estimator, chip, dtype = Estimator(program, topology, length), topology.chip, program.context.dtype
    if not chip.emulates(dtype.name):
        return estimator
    assumed_flops = chip.flops * 2 / dtype.itemsize

    def at_float32_rate(variant: Program) -> Estimate:
        estimate = estimator(variant)
        seconds = estimate.compute_seconds * assumed_flops / chip.float32_flops
        return dataclasses.replace(estimate, compute_seconds=seconds)

    return at_float32_rate


def make_plan(program: Program, topology: Topology, model: str, length: int) -> Plan:
    """Plans the worst case, in which every sequence has `length` tokens and nothing is shared."""
    estimate = make_estimator(program, topology, length)(program)
    flops = program.batch_format.batch_size * program.objective.sequences * flops_per_sequence(program, length)
    result = {
        "topology": topology.name,
        "model": model,
        "mesh": dict(program.layout.mesh.shape),
        "attention": program.context.attention.kernel,
        "remat": program.context.remat,
        "microbatches": estimate.microbatches,
        "row_tokens": estimate.tokens * program.layout.shards("length"),
        "memory_by": "estimate",
        "fits": estimate.peak <= topology.limit,
        "peak_bytes_per_device": estimate.peak,
        "limit_bytes_per_device": topology.limit,
        "bytes_per_device": estimate.device,
        "host_bytes_per_device": estimate.host,
        "flops_per_step": flops,
        **dict.fromkeys(("collectives", "largest_gather_bytes", "gathers_all_layers", "involuntary_rematerialization")),
        "notes": _notes(program, topology),
        "estimate": {
            "peak_bytes_per_device": estimate.peak,
            "step_seconds": estimate.seconds,
            "compute_seconds": estimate.compute_seconds,
            "hbm_seconds": estimate.hbm_seconds,
            "link_seconds": estimate.link_seconds,
            "mfu": flops / (estimate.seconds * topology.device_count * topology.chip.flops),
            "sent_bytes": {cause: int(each.bytes) for cause, each in estimate.traffic.items()},
        },
    }
    return result | _by_the_compiler(program, topology, estimate) if topology.has_compiler else result


def report(run_dir: str, result: Plan) -> None:
    """Writes plan.json, and logs what is in it."""
    file = storage.path(run_dir, "run_dir") / "plan.json"
    write_json(file, result)
    on_host = {f"{kind}, on the host": size for kind, size in result["host_bytes_per_device"].items()}
    for kind, size in (result["bytes_per_device"] | on_host).items():
        log.info("  %-28s %8.2f GB", kind, size / 1e9)
    log.info(
        "Peak memory per device, %s: %.2f GB of %.2f GB. %s",
        "by the compiler" if result["memory_by"] == "compiler" else "an analytic estimate",
        *(result["peak_bytes_per_device"] / 1e9, result["limit_bytes_per_device"] / 1e9),
        "It fits." if result["fits"] else "It does not fit.",
    )
    for note in result["notes"]:
        log.info("%s", note)
    if result["collectives"]:
        log.info("Collectives per step and device:")
        for kind, each in result["collectives"].items():
            note = "" if each["exact"] else "  (a branch or a loop of unknown length is counted once)"
            log.info("  %-20s %7d %8.2f GB%s", kind, each["count"], each["bytes"] / 1e9, note)
        whole = "An all-gather yields" if result["gathers_all_layers"] else "No all-gather yields"
        log.info(
            "%s all layers' weights at once. The largest has %.3f GB.", whole, result["largest_gather_bytes"] / 1e9
        )
    if result["memory_by"] == "compiler":
        found = "an" if result["involuntary_rematerialization"] else "no"
        log.info("The partitioner reported %s involuntary full rematerialization.", found)
    roofline = result["estimate"]
    log.info(
        "Roofline estimate: at least %.3g s a step (arithmetic %.3g, HBM %.3g, links %.3g), so at most %.0f%% MFU.",
        *(roofline[f"{part}_seconds"] for part in ("step", "compute", "hbm", "link")),
        100 * roofline["mfu"],
    )
    log.info("%.3g FLOPs per step, with the %s kernel. Wrote %s.", result["flops_per_step"], result["attention"], file)


def _notes(program: Program, topology: Topology) -> list[str]:
    """Returns what a reader must know to judge the plan's figures."""
    notes = []
    if topology.platform == "tpu" and not topology.has_compiler:
        notes.append(
            "The TPU compiler is not installed, so the memory is estimated from shapes. For the compiler's own figure,"
            ' on x86 Linux: pip install "jax[tpu]"'
        )
    chip, dtype = topology.chip, program.context.dtype.name
    if chip.emulates(dtype):
        copies = " It makes float32 copies to do so, which the estimate leaves out." if dtype == "bfloat16" else ""
        notes.append(
            f"The {topology.generation.upper()} has no hardware for {dtype} matmuls, and does them in float32,"
            f" {chip.flops / chip.float32_flops:.0f} times slower than in float16.{copies}"
            " Try --config.model.dtype=float16."
        )
    return notes


def _by_the_compiler(program: Program, topology: Topology, estimate: Estimate) -> Plan:
    sizes = (estimate.microbatches, program.batch_format.packer.rows, estimate.tokens * program.layout.shards("length"))
    log.info("Compiling for %s: %d microbatch(es) of %d × %d tokens.", topology.name, *sizes)
    state = program.abstract_state
    accumulate = compile_and_read(program.accumulate.lower(*program.accumulate_arguments()))
    update = compile_and_read(program.update.lower(*program.update_arguments()))

    # Each with what stays on the device beside its arguments.
    peak = max(
        accumulate.peak + memory.on_chip(state.optimizer), update.peak + memory.on_chip(program.abstract_state.frozen)
    )
    peak, parts = peak + sum(program.other_bytes.values()), memory.resident(program)
    result = {
        "memory_by": "compiler",
        "fits": False,
        "peak_bytes_per_device": peak,
        "bytes_per_device": parts | {"activations and temporaries": max(peak - sum(parts.values()), 0)},
        "involuntary_rematerialization": accumulate.involuntary or update.involuntary,
    }
    if accumulate.collectives is None or update.collectives is None:
        return result

    kinds: dict[str, dict[str, Any]] = {}
    for times, compilation in ((estimate.microbatches, accumulate.collectives), (1, update.collectives)):
        for each in compilation:
            total = kinds.setdefault(each.kind, {"count": 0, "bytes": 0, "exact": True})
            total["count"] += times * each.runs
            total["bytes"] += times * each.runs * each.bytes
            total["exact"] &= each.exact
    every = accumulate.collectives + update.collectives
    return result | {
        "fits": peak <= topology.limit,
        "host_bytes_per_device": estimate.host | ({"activations": accumulate.host} if program.context.offload else {}),
        "collectives": dict(sorted(kinds.items())),
        "largest_gather_bytes": max((each.bytes for each in every if each.kind == "all-gather"), default=0),
        "gathers_all_layers": bool(
            gathered_whole(every, stored_arrays(state.params | program.abstract_state.frozen.policy))
        ),
    }
