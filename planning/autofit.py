"""`--autofit`: ranks meshes, remat policies and microbatch sizes by estimate, and compiles them until one fits."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..configs.base import Config
from ..configs.loading import with_values
from ..errors import UserError
from ..layers.context import REMAT
from ..sharding import MESH_AXES, abstract_layout
from ..training.models import JobModels
from ..training.program import Program
from ..training.program_builder import build_program
from .estimate import TEMPORARIES, Estimate, Estimator
from .planner import Plan, make_plan, open_sources, report
from .topologies import Topology, find_topology

log = logging.getLogger(__name__)

MAX_COMPILATIONS = 4  # each takes minutes for a large model
MAX_TENSOR = 16  # with a larger mesh.tensor, the all-reduces take longer than the matmuls between them
MIN_PIECE_TOKENS = 128  # mesh.context cuts a row into pieces, and a shorter piece is padded to this
ESTIMATE_MEMORY_SHARE = 0.9  # if no compiler can confirm an estimate, it may use only this share of the memory


class Candidate(NamedTuple):
    settings: dict[str, Any]  # by config key
    estimate: Estimate

    @property
    def flags(self) -> str:
        return " ".join(f"--config.{key}={value}" for key, value in self.settings.items())


def autofit(config: Config, slice_name: str) -> Plan:
    """Reports and returns the plan of the fastest setting that fits, with that setting under "flags"."""
    topology = find_topology(slice_name)
    models = open_sources(config)
    ranked = rank(config, topology, models)
    budget = topology.memory_limit if topology.has_compiler else int(ESTIMATE_MEMORY_SHARE * topology.memory_limit)
    log.info("Estimated %d settings, of which %d should fit.", len(ranked), len(_within(ranked, budget)))

    smallest = min(ranked, key=lambda candidate: candidate.estimate.peak)
    for attempt in range(1, MAX_COMPILATIONS + 1):
        # An estimate may be too high as well as too low, so the setting with the least memory is the last try.
        fitting = _within(ranked, budget)
        best = fitting[0] if fitting and attempt < MAX_COMPILATIONS else smallest
        chosen = with_values(config, best.settings)
        program = build_program(chosen, topology.layout(chosen.mesh.to_dict()), models)
        resident = best.estimate.peak - best.estimate.device_bytes[TEMPORARIES]
        if resident > topology.memory_limit:  # this part is exact, so compiling would not help
            needed = best.estimate.peak
            break

        log.info("Trying %s", best.flags)
        result = make_plan(program, topology, models.source.name)
        result["flags"] = best.flags
        if result["fits"]:
            report(config.run_dir, result)
            log.info("The best setting that fits:\n  %s", best.flags)
            return result
        needed = result["peak_bytes_per_device"]
        if best is smallest:
            break
        log.info("That needs %.2f GB of %.2f GB.", needed / 1e9, topology.memory_limit / 1e9)
        budget = best.estimate.peak - max(needed - topology.memory_limit, 1)  # the next must save what was missing
    raise UserError(
        f"No setting fits {slice_name}. The one with the least memory needs about {needed / 1e9:.1f} GB per device, of"
        f" {topology.memory_limit / 1e9:.1f} GB:\n  {best.flags}\nTry more devices, a lower data.max_length,"
        " --config.optimizer.offload=true, --config.model.offload=true or model.mlp_chunk."
    )


def rank(config: Config, topology: Topology, models: JobModels) -> list[Candidate]:
    """Returns every valid setting with its estimate, the fastest first. It builds the program of each mesh."""
    candidates: list[Candidate] = []
    last_error = UserError(f"No mesh of {topology.device_count} devices suits this model.")
    for sizes in _meshes(topology, has_experts=bool(models.source.arch.experts), length=config.data.max_length):
        mesh_settings = {f"mesh.{axis}": size for axis, size in sizes.items()}
        # A microbatch of one token is raised to the least that holds an example.
        smallest = with_values(config, mesh_settings | {"model.remat": "full", "train.microbatch_tokens": 1})
        try:
            layout = abstract_layout(
                smallest.mesh.to_dict(), topology.device_count, topology.platform, topology.chip.architecture
            )
            program = build_program(smallest, layout, models)
        except UserError as error:
            last_error = error
            continue
        candidates += _candidates_on_mesh(program, topology, mesh_settings)
    if not candidates:  # then the mistake is not in the mesh
        raise last_error
    return sorted(candidates, key=_cost)


def _candidates_on_mesh(program: Program, topology: Topology, mesh_settings: dict[str, Any]) -> Iterator[Candidate]:
    """Yields each remat policy with microbatches of doubling size, until one is the whole step or does not fit."""
    estimator = Estimator(program, topology)
    for remat in REMAT:
        if remat == "none" and program.context.offload:  # model.offload needs a remat policy
            continue
        for doublings in itertools.count():
            row_tokens = program.batch_format.packer.row_tokens * 2**doublings
            estimate = estimator(remat=remat, row_tokens=row_tokens)
            settings = {"model.remat": remat, "train.microbatch_tokens": row_tokens * program.context.pipeline_rows}
            yield Candidate(mesh_settings | settings, estimate)
            if estimate.microbatches == 1 or estimate.peak > topology.memory_limit:
                break


def _cost(candidate: Candidate) -> tuple[float, int]:
    """Orders by time, and then by memory. Traffic that overlaps counts a little, since no overlap is perfect."""
    estimate = candidate.estimate
    return estimate.seconds + estimate.link_seconds / 10, estimate.peak


def _within(candidates: list[Candidate], budget: int) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.estimate.peak <= budget]


def _meshes(topology: Topology, has_experts: bool, length: int) -> Iterator[dict[str, int]]:
    """Yields each way to divide the devices among the mesh's axes. Only `data` goes across slices."""
    max_sizes = {"tensor": MAX_TENSOR, "context": max(length // MIN_PIECE_TOKENS, 1)}
    if not has_experts:
        max_sizes["expert"] = 1

    def factorizations(devices: int, axes: tuple[str, ...]) -> Iterator[dict[str, int]]:
        if not axes:
            if devices == 1:
                yield {}
            return
        for size in range(1, min(devices, max_sizes.get(axes[0], devices)) + 1):
            if devices % size == 0:
                for rest in factorizations(devices // size, axes[1:]):
                    yield {axes[0]: size} | rest

    for sizes in factorizations(topology.device_count // topology.slices, MESH_AXES):
        yield sizes | {"data": sizes["data"] * topology.slices}
