"""`--plan`: finds a step's memory, FLOPs and traffic on TPUs or GPUs, without the devices, the weights or the data."""

import logging
from collections.abc import Sequence
from typing import Any

from .. import storage
from ..configs.base import Config
from ..training import memory
from ..training.models import JobModels, models_for, open_model, open_model_preset
from ..training.objective import make_objective
from ..training.program import Program
from ..training.program_builder import build_program
from ..training.reporting.flops import FlopCounter
from ..weights.converted import stored_arrays
from ..weights.hub import Unreachable
from ..weights.json_files import write_json
from .compilation import compile_and_read, gathered_whole
from .estimate import TEMPORARIES, Estimate, Estimator
from .hlo import Collective
from .topologies import Topology, find_topology

log = logging.getLogger(__name__)

Plan = dict[str, Any]  # the content of plan.json, whose fields docs/planning.md describes


def plan(config: Config, slice_name: str) -> Plan:
    """Plans the job on the named slice, writes and logs the plan, and returns it."""
    topology = find_topology(slice_name)
    models = open_sources(config)
    program = build_program(config, topology.layout(config.mesh.to_dict()), models)
    result = make_plan(program, topology, models.source.name)
    report(config.run_dir, result)
    if not result["fits"]:
        log.info("%s\n--autofit searches the mesh, remat and the microbatch's size.", memory.advice(program))
    return result


def open_sources(config: Config) -> JobModels:
    """Opens the model and its reference. A plan needs only sizes, so the preset serves for a source out of reach."""
    try:
        source = open_model(config.model, config.tokenizer)
    except Unreachable as error:
        if not config.model.preset:
            raise
        log.warning("%s\nPlanning with model.preset=%s instead.", error, config.model.preset)
        source = open_model_preset(config.model)
    return models_for(config.objective, make_objective(config), source, tokenizer=None)


def make_plan(program: Program, topology: Topology, model_name: str) -> Plan:
    """Plans the worst case, in which every sequence has `data.max_length` tokens and nothing is shared.

    The memory is the compiler's figure if this machine can compile for the topology, and else an estimate.
    """
    estimate = Estimator(program, topology)()
    batch = program.batch_format
    flops = batch.batch_size * batch.sequences * FlopCounter.for_program(program)([batch.max_length])
    result = {
        "topology": topology.name,
        "model": model_name,
        "mesh": dict(program.layout.mesh.shape),
        "attention": program.context.attention.kernel,
        "remat": program.context.remat,
        "microbatches": estimate.microbatches,
        "row_tokens": estimate.piece_tokens * program.layout.shards("length"),
        "memory_by": "estimate",
        "fits": estimate.peak <= topology.memory_limit,
        "peak_bytes_per_device": estimate.peak,
        "limit_bytes_per_device": topology.memory_limit,
        "bytes_per_device": estimate.device_bytes,
        "host_bytes_per_device": estimate.host_bytes,
        "flops_per_step": flops,
        # Only the compiler can give these four.
        "collectives": None,
        "largest_gather_bytes": None,
        "gathers_all_layers": None,
        "involuntary_rematerialization": None,
        "notes": _notes(topology, dtype=program.context.dtype.name),
        "estimate": {
            "peak_bytes_per_device": estimate.peak,
            "step_seconds": estimate.seconds,
            "compute_seconds": estimate.compute_seconds,
            "hbm_seconds": estimate.hbm_seconds,
            "link_seconds": estimate.link_seconds,
            "mfu": flops / (estimate.seconds * topology.device_count * topology.chip.flops),
            "sent_bytes": {cause: int(traffic.bytes) for cause, traffic in estimate.traffic.items()},
        },
    }
    if topology.has_compiler:
        result |= _compiled_fields(program, topology, estimate)
    return result


def report(run_dir: str, result: Plan) -> None:
    """Writes plan.json in `run_dir`, and logs what is in it."""
    file = storage.path(run_dir, "run_dir") / "plan.json"
    write_json(file, result)
    by_compiler = result["memory_by"] == "compiler"

    on_host = {f"{kind}, on the host": size for kind, size in result["host_bytes_per_device"].items()}
    for kind, size in (result["bytes_per_device"] | on_host).items():
        log.info("  %-28s %8.2f GB", kind, size / 1e9)
    log.info(
        "Peak memory per device, %s: %.2f GB of %.2f GB. %s",
        "by the compiler" if by_compiler else "an analytic estimate",
        result["peak_bytes_per_device"] / 1e9,
        result["limit_bytes_per_device"] / 1e9,
        "It fits." if result["fits"] else "It does not fit.",
    )
    for note in result["notes"]:
        log.info("%s", note)

    if result["collectives"]:
        log.info("Collectives per step and device:")
        for kind, total in result["collectives"].items():
            note = "" if total["exact"] else "  (a branch or a loop of unknown length is counted once)"
            log.info("  %-20s %7d %8.2f GB%s", kind, total["count"], total["bytes"] / 1e9, note)
        log.info(
            "%s all-gather yields all layers' weights at once. The largest has %.3f GB.",
            "An" if result["gathers_all_layers"] else "No",
            result["largest_gather_bytes"] / 1e9,
        )
    if by_compiler:
        article = "an" if result["involuntary_rematerialization"] else "no"
        log.info("The partitioner reported %s involuntary full rematerialization.", article)

    roofline = result["estimate"]
    log.info(
        "Roofline estimate: at least %.3g s a step (arithmetic %.3g, HBM %.3g, links %.3g), so at most %.0f%% MFU.",
        roofline["step_seconds"],
        roofline["compute_seconds"],
        roofline["hbm_seconds"],
        roofline["link_seconds"],
        100 * roofline["mfu"],
    )
    log.info("%.3g FLOPs per step, with the %s kernel. Wrote %s.", result["flops_per_step"], result["attention"], file)


def _notes(topology: Topology, dtype: str) -> list[str]:
    """Returns what a reader must know to judge the plan's figures."""
    notes = []
    if topology.platform == "tpu" and not topology.has_compiler:
        notes.append(
            "The TPU compiler is not installed, so the memory is estimated from shapes. For the compiler's own figure,"
            ' on x86 Linux: pip install "jax[tpu]"'
        )
    chip = topology.chip
    if chip.emulates(dtype):
        copies = " It makes float32 copies to do so, which the estimate leaves out." if dtype == "bfloat16" else ""
        notes.append(
            f"The {topology.generation.upper()} has no hardware for {dtype} matmuls, and does them in float32,"
            f" {chip.flops / chip.float32_flops:.0f} times slower than in float16.{copies}"
            " Try --config.model.dtype=float16."
        )
    return notes


def _compiled_fields(program: Program, topology: Topology, estimate: Estimate) -> Plan:
    """Compiles the step's two programs, and returns the fields of a plan that the compiler has better answers for."""
    log.info(
        "Compiling for %s: %d microbatch(es) of %d × %d tokens.",
        topology.name,
        estimate.microbatches,
        program.batch_format.packer.rows,
        estimate.piece_tokens * program.layout.shards("length"),
    )
    accumulate = compile_and_read(program.accumulate.lower(*program.accumulate_arguments()))
    update = compile_and_read(program.update.lower(*program.update_arguments()))

    # The compiler counts only a program's own arguments, but the rest of the state stays on the device while it runs.
    state = program.abstract_state
    during_accumulate = accumulate.peak + memory.bytes_on_chip(state.optimizer)
    during_update = update.peak + memory.bytes_on_chip(state.frozen)
    peak = max(during_accumulate, during_update) + sum(program.other_bytes.values())
    resident = memory.resident_bytes(program)
    fields = {
        "memory_by": "compiler",
        "fits": False,
        "peak_bytes_per_device": peak,
        "bytes_per_device": resident | {TEMPORARIES: max(peak - sum(resident.values()), 0)},
        "involuntary_rematerialization": accumulate.involuntary or update.involuntary,
    }
    if accumulate.collectives is None or update.collectives is None:  # the compiler refused one as too large
        return fields

    offloaded = {"activations": accumulate.host_bytes} if program.context.offload else {}
    gathers = [op for op in accumulate.collectives + update.collectives if op.kind == "all-gather"]
    return fields | {
        "fits": peak <= topology.memory_limit,
        "host_bytes_per_device": estimate.host_bytes | offloaded,
        "collectives": _totals_by_kind(estimate.microbatches * accumulate.collectives + update.collectives),
        "largest_gather_bytes": max((gather.bytes for gather in gathers), default=0),
        "gathers_all_layers": bool(gathered_whole(gathers, stored_arrays(state.all_params()))),
    }


def _totals_by_kind(collectives: Sequence[Collective]) -> dict[str, dict[str, Any]]:
    """Adds up the count and the bytes of each kind of collective, and says whether those sums are exact."""
    totals: dict[str, dict[str, Any]] = {}
    for collective in collectives:
        total = totals.setdefault(collective.kind, {"count": 0, "bytes": 0, "exact": True})
        total["count"] += collective.runs
        total["bytes"] += collective.runs * collective.bytes
        total["exact"] &= collective.exact
    return dict(sorted(totals.items()))
