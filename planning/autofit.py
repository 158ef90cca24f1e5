"""`--autofit`: ranks meshes, remat policies and microbatch sizes by estimate, and compiles them until one fits."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..configs.base import Config
from ..configs.loading import with_values
from ..errors import UserError
from ..layers.context import REMAT
from ..sharding import MESH_AXES, abstract_layout
from ..training.models import Models
from ..training.program import Program
from ..training.program_builder import build_program
from .estimate import Estimate
from .planner import Plan, make_estimator, make_plan, open_sources, report
from .topologies import Topology, find_topology

log = logging.getLogger(__name__)

MOST_COMPILATIONS = 4  # each takes minutes for a large model
MOST_TENSOR = 16  # beyond this the all-reduces take longer than the matmuls between them
ESTIMATED_SHARE = 0.9  # of the memory: a margin, where no compiler confirms the estimate
LEAST_PIECE = 128  # tokens; a shorter piece of a row is padded to this


class Candidate(NamedTuple):
    settings: dict[str, Any]  # by config key
    estimate: Estimate

    @property
    def flags(self) -> str:
        return " ".join(f"--config.{key}={value}" for key, value in self.settings.items())


def autofit(config: Config, name: str) -> Plan:
    topology = find_topology(name)
    models = open_sources(config)
    ranked = rank(config, topology, models)
    budget = topology.limit if topology.has_compiler else int(ESTIMATED_SHARE * topology.limit)
    log.info("Estimated %d settings, of which %d should fit.", len(ranked), len(_within(ranked, budget)))

    leanest = min(ranked, key=lambda each: each.estimate.peak)
    for left in reversed(range(MOST_COMPILATIONS)):
        # The estimate may be too high as well as too low, so the leanest is tried before giving up.
        best = next(iter(_within(ranked, budget)), leanest) if left else leanest
        chosen = with_values(config, best.settings)
        program = build_program(chosen, topology.layout(chosen.mesh.to_dict()), models)
        held = best.estimate.peak - best.estimate.device["activations and temporaries"]
        if held > topology.limit:  # no compiler can help that
            needed = best.estimate.peak
            break
        log.info("Trying %s", best.flags)
        result = make_plan(program, topology, models.source.name, config.data.max_length)
        result["flags"] = best.flags
        if result["fits"]:
            report(config.run_dir, result)
            log.info("The best setting that fits:\n  %s", best.flags)
            return result
        needed = result["peak_bytes_per_device"]
        if best is leanest:
            break
        log.info("That needs %.2f GB of %.2f GB.", needed / 1e9, topology.limit / 1e9)
        budget = best.estimate.peak - max(needed - topology.limit, 1)
    raise UserError(
        f"No setting fits {name}. The one with the least memory needs about {needed / 1e9:.1f} GB per device, of"
        f" {topology.limit / 1e9:.1f} GB:\n  {best.flags}\nTry more devices, a lower data.max_length,"
        " --config.optimizer.offload=true, --config.model.offload=true or model.mlp_chunk."
    )


def rank(config: Config, topology: Topology, models: Models) -> list[Candidate]:
    """Every valid setting, the fastest first. Hidden traffic counts a little, as no overlap is perfect."""
    candidates, length = [], config.data.max_length
    refusal = UserError(f"No mesh of {topology.device_count} devices suits this model.")
    for sizes in _meshes(topology, bool(models.source.arch.experts), length):
        mesh = {f"mesh.{axis}": size for axis, size in sizes.items()}
        least = with_values(config, mesh | {"model.remat": "full", "train.microbatch_tokens": 1})
        try:
            layout = abstract_layout(
                least.mesh.to_dict(), topology.device_count, topology.platform, topology.chip.architecture
            )
            program = build_program(least, layout, models)
        except UserError as error:
            refusal = error
            continue
        estimator = make_estimator(program, topology, length)
        for remat in (each for each in REMAT if each != "none" or not config.model.offload):
            for doublings in itertools.count():
                row_tokens = program.batch_format.packer.row_tokens << doublings
                tokens = row_tokens * program.context.pipeline_rows
                estimate = estimator(_variant(program, remat, row_tokens))
                candidates.append(Candidate(mesh | {"model.remat": remat, "train.microbatch_tokens": tokens}, estimate))
                if estimate.microbatches == 1 or estimate.peak > topology.limit:
                    break
    if not candidates:  # then the mistake is not in the mesh
        raise refusal
    return sorted(
        candidates, key=lambda each: (each.estimate.seconds + each.estimate.link_seconds / 10, each.estimate.peak)
    )


def _within(candidates: list[Candidate], budget: int) -> list[Candidate]:
    return [each for each in candidates if each.estimate.peak <= budget]


def _meshes(topology: Topology, has_experts: bool, length: int) -> Iterator[dict[str, int]]:
    """The ways to share out one slice's devices. Only `data` goes across slices."""
    most = {"tensor": MOST_TENSOR, "context": max(length // LEAST_PIECE, 1)} | ({} if has_experts else {"expert": 1})

    def share(devices: int, axes: tuple[str, ...]) -> Iterator[dict[str, int]]:
        if not axes:
            yield from [{}] if devices == 1 else []
            return
        for size in range(1, min(devices, most.get(axes[0], devices)) + 1):
            if devices % size == 0:
                yield from ({axes[0]: size} | rest for rest in share(devices // size, axes[1:]))

    for sizes in share(topology.device_count // topology.slices, MESH_AXES):
        yield sizes | {"data": sizes["data"] * topology.slices}


def _variant(program: Program, remat: str, row_tokens: int) -> Program:
    """Good for an estimate only. Building a program for each of thousands of settings would take minutes."""
    policy = dataclasses.replace(program.policy, context=dataclasses.replace(program.context, remat=remat))
    packer = dataclasses.replace(program.batch_format.packer, row_tokens=row_tokens)
    return dataclasses.replace(
        program,
        functions=dataclasses.replace(program.functions, policy=policy),
        batch_format=dataclasses.replace(program.batch_format, packer=packer),
    )
