"""A job with its models, hosts and devices cut down to what a laptop holds, and all else as the recipe has it.

This file is also the recipe that the rehearsal gives train.py: `get_config` loads the user's, and applies the changes.
"""

import dataclasses
import importlib.util
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from meshlm.configs.base import Config
from meshlm.configs.loading import edit_recipe
from meshlm.inputs.sources import has_eval
from meshlm.planning.small_model import small_fields, write_small_model
from meshlm.planning.topologies import Topology
from meshlm.training.models import Models
from meshlm.training.program import Program
from meshlm.training.rl.rewards import open_reward_models

_VARIABLE = "MESHLM_REHEARSAL"  # the environment carries the job, since a data link may hold a secret
STEP_TOKENS = 2**14  # a step's batch is cut down to about this many tokens, if every sequence had full length
ANSWER_TOKENS = 8  # a model with random weights never ends an answer by itself
UNREACHED_STEP = 10**6  # the first launch is stopped long before it


@dataclasses.dataclass(frozen=True)
class SmallJob:
    recipe: str
    overrides: dict[str, Any]  # the user's, and then those that shrink the job
    reward_models: dict[str, str]  # from each source in objective.rewards to the folder of its small copy
    hosts: int
    devices: int  # on all hosts together
    plain_kernels: bool  # plain JAX stands in for Triton's kernels, because Triton is not installed here

    def environment(self) -> dict[str, str]:
        """Returns the environment in which train.py, given this file as its recipe, runs as one host of the job."""
        return os.environ | {
            _VARIABLE: json.dumps(dataclasses.asdict(self)),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(self.devices // self.hosts),
            "WANDB_MODE": "offline",
            "WANDB_DIR": str(Path(self.overrides["run_dir"]).parent),
            "PYTHONUNBUFFERED": "1",
        }

    def config(self) -> ConfigDict:
        config = edit_recipe(self.recipe, self.overrides)
        config.objective.rewards = [
            {**entry, "model": self.reward_models[entry["model"]]}
            if isinstance(entry, Mapping) and entry.get("model")
            else entry
            for entry in config.objective.rewards
        ]
        if not has_eval(config.data):  # training rows stand in, so that evaluation is rehearsed too
            config.data.eval, config.data.eval_split = config.data.train, config.data.train_split
        return config


def get_config() -> ConfigDict:
    return SmallJob(**json.loads(os.environ[_VARIABLE])).config()


def make_small_job(
    recipe: str,
    overrides: Mapping[str, Any],
    config: Config,
    models: Models,
    program: Program,
    topology: Topology,
    folder: Path,
) -> SmallJob:
    """Writes the small models into `folder`. `config` is `recipe` with `overrides`, and `program` is of full size."""
    mesh = small_mesh(program.layout.mesh.shape)
    changes: dict[str, Any] = {f"mesh.{axis}": size for axis, size in mesh.items()}
    changes |= _small_models(config, models, folder, stages=mesh["stage"])
    changes |= _small_batch(config, program, mesh)
    changes |= {
        "run_dir": str(folder / "run"),
        "platform": "cpu",
        "train.emulate": topology.generation,
        # The rehearsal decides when the run stops, and needs to see each step.
        "train.steps": UNREACHED_STEP,
        "train.start_step": 0,
        "train.time_limit": "",
        "checkpoint.every": 2,
        "checkpoint.keep": config.checkpoint.keep or 2,  # no disk has room for all up to that step
        "checkpoint.last": True,
        "eval.steps": 1,
        "log.every": 1,
        "log.display": "json",
        "serve.cache_bytes": 0,
    }
    uses_triton = program.context.attention.kernel == "triton" or program.context.matmuls is not None
    plain_kernels = uses_triton and importlib.util.find_spec("triton") is None
    if plain_kernels:
        changes |= {"model.attention": "blockwise", "model.matmul": "xla"}

    reward_models = {}
    for number, source in enumerate(open_reward_models(config.objective.rewards) if models.objective.rewarded else []):
        write_small_model(source, copy := folder / f"reward_model_{number}", stages=mesh["stage"])
        reward_models[source.name] = str(copy)
    # A whole mapping must come after the entries that the user has set in it, so an earlier value is moved.
    kept = {key: value for key, value in overrides.items() if key not in changes}
    return SmallJob(
        recipe=recipe,
        overrides=kept | changes,
        reward_models=reward_models,
        hosts=min(topology.hosts, 2),
        devices=math.prod(mesh.values()),
        plain_kernels=plain_kernels,
    )


def small_mesh(shape: Mapping[str, int]) -> dict[str, int]:
    """Returns a mesh in which every axis that the real one splits has two devices."""
    mesh = {axis: min(size, 2) for axis, size in shape.items()}
    for axis in ("fsdp", "data"):
        if math.prod(mesh.values()) == 2 and shape[axis] >= 4:
            mesh[axis] = 4  # so that each of two hosts has several devices, as real ones do
    return mesh


def _small_models(config: Config, models: Models, folder: Path, stages: int) -> dict[str, Any]:
    """Returns the overrides that replace the model, and its reference or teacher."""
    source = models.source.without_heads or models.source
    keep_depth = bool(config.train.freeze)  # its pattern may name any layer
    changes: dict[str, Any]
    if config.model.source:
        write_small_model(source, folder / "model", stages, keep_depth)
        changes = {"model.source": str(folder / "model"), "model.fields": "{}"}  # those describe the real source
        if config.lora.rank and config.quant.weights == "none" and source.formats:
            changes["quant.weights"] = next(iter(source.formats.values())).kind  # the copy is not stored quantized
    else:
        fields = dict(config.model.fields) | small_fields(source, stages, keep_depth)
        changes = {"model.fields": json.dumps(fields)}
    key = models.objective.reference_key
    if models.reference and getattr(config.objective, key):
        write_small_model(models.reference, folder / key, stages)
        changes[f"objective.{key}"] = str(folder / key)
    return changes


def _small_batch(config: Config, program: Program, mesh: Mapping[str, int]) -> dict[str, Any]:
    """Returns the overrides that cut a step down. A device's share of a row keeps its length."""
    real_ring = program.layout.shards("length")
    ring = math.prod(mesh[axis] for axis in program.layout.mesh_axes("length"))
    length = config.data.max_length
    if program.objective.data.joins_documents:  # other objectives would lose rows to a shorter limit
        length = math.ceil(length * ring / real_ring)
    example_tokens = length * program.objective.sequences * (program.objective.group or 1)
    batch_size = min(config.train.batch_size, max(STEP_TOKENS // example_tokens, 2))
    return {
        "data.max_length": length,
        "train.batch_size": batch_size,
        "eval.batch_size": min(config.eval.batch_size or batch_size, batch_size),
        "sampling.max_tokens": min(config.sampling.max_tokens or ANSWER_TOKENS, ANSWER_TOKENS),
    }
