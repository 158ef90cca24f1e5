"""Lets a run that version 0.1 began go on as it was, although later versions read data and train differently.

A run's config.json lists under `KEY` the parts of it that 0.1 began:

    "data.train", "data.eval"   that source has no splits, keeps its blank rows, and is not pinned to a commit
    "training"                  there is no dropout, and Adafactor has Optax's defaults

The list is empty for a newer run. Version 0.1 itself wrote no such key.
"""

from collections.abc import Mapping
from typing import Any

from ...configs.base import Config
from ...configs.loading import with_values

KEY = "begun_by_version_0_1"
# Adafactor's state has other shapes under today's defaults, so a checkpoint of 0.1 would not load with them.
_ADAFACTOR_DEFAULTS = {"multiply_by_parameter_scale": True, "min_dim_size_to_factor": 128}


def parts_begun(saved: Mapping[str, Any], has_checkpoint: bool) -> list[str]:
    """Returns the parts that 0.1 began of the run whose config.json is `saved`, which is empty for a new run."""
    parts = saved.get(KEY, [*saved.get("fingerprints", {}), "training"])
    # A run without a checkpoint starts its training again. It must still read the same examples.
    return [part for part in parts if has_checkpoint or part != "training"]


def with_its_defaults(config: Config) -> Config:
    """Returns the config with which this version computes a step as 0.1 did."""
    changes: dict[str, Any] = {"model.dropout": "off"}
    if config.optimizer.name == "adafactor":
        changes["optimizer.arguments"] = _ADAFACTOR_DEFAULTS | dict(config.optimizer.arguments)
    return with_values(config, changes)
