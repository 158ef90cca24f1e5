"""TPU slices and GPU clusters by name. A slice gives devices that can be compiled for on a machine that has none."""

import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental import topologies

from ..chips import GPUS, GPUS_PER_HOST, TPUS, Chip
from ..errors import UserError
from ..runtime import gpu_memory_fraction
from ..sharding import Layout, abstract_layout, make_layout

TPU_CHIPS_PER_HOST = 4


@dataclasses.dataclass(frozen=True)
class Topology:
    """The devices that a job is planned for."""

    name: str  # as the user wrote it
    generation: str  # a key of `TPUS` or `GPUS`
    grid: tuple[int, ...]  # of the chips in one slice; GPUs have one dimension
    slices: int = 1

    @property
    def platform(self) -> str:
        return "tpu" if self.generation in TPUS else "gpu"

    @property
    def chip(self) -> Chip:
        return (TPUS | GPUS)[self.generation]

    @property
    def device_count(self) -> int:
        return self.slices * math.prod(self.grid) * self.chip.devices

    @property
    def hosts(self) -> int:
        """The number of machines, each of which runs one process."""
        chips = math.prod(self.grid)
        if self.platform == "gpu":
            return math.ceil(chips / GPUS_PER_HOST)
        if self.generation in ("v5e", "v6e") and chips <= 8:  # Cloud TPU gives up to eight of these to one VM
            return self.slices
        return self.slices * math.ceil(chips / TPU_CHIPS_PER_HOST)

    @property
    def has_compiler(self) -> bool:
        """Whether this machine can compile for the devices. Only TPUs have such a compiler, in libtpu."""
        return self.platform == "tpu" and importlib.util.find_spec("libtpu") is not None

    @property
    def island_size(self) -> int:
        """The number of devices that reach each other without the network: a TPU slice, or the GPUs of one host."""
        return self.device_count // self.slices if self.platform == "tpu" else GPUS_PER_HOST

    @property
    def memory_limit(self) -> int:
        """The bytes that a program may use on one device. JAX takes only a share of a GPU's memory."""
        if self.platform == "tpu":
            return self.chip.memory
        return int(self.chip.memory * gpu_memory_fraction())

    def layout(self, sizes: Mapping[str, Any]) -> Layout:
        """Returns the layout that a job gets here. Without a compiler, it gives only the sizes of shards."""
        if self.has_compiler:
            return make_layout(sizes, self.devices())
        return abstract_layout(sizes, self.device_count, self.platform, self.chip.architecture, self.slices)

    def devices(self) -> list[jax.Device]:
        """Returns TPU devices that can be compiled for, though not run on. It needs libtpu."""
        # Without these, libtpu asks a cloud metadata server about the machine, and lets no other process load it.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        for variable, value in {
            "TPU_ACCELERATOR_TYPE": "v5litepod-8",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }.items():
            os.environ.setdefault(variable, value)
        # Otherwise the partitioner's reports, which a plan looks for, go only to a file. It is read once, at loading.
        os.environ["TPU_STDERR_LOG_LEVEL"] = "1"
        options: dict[str, Any] = {"num_slices": self.slices} if self.slices > 1 else {}
        if math.prod(self.grid) < 4:
            options["chips_per_host_bounds"] = (*self.grid, 1)[:3]
        if self.generation == "v4":  # as in Cloud TPU, where a chip's two cores are one device
            options["chip_config_name"] = "megacore"
        grid = "x".join(map(str, self.grid))
        try:
            return topologies.get_topology_desc(f"{self.generation}:{grid}", "tpu", **options).devices
        except RuntimeError as error:
            raise UserError(f"The TPU compiler knows no slice {self.name!r}: {error}") from error


def find_topology(name: str) -> Topology:
    """Reads a Cloud TPU's name (v6e-8), a grid of chips (v5p:4x4x8), several slices (2xv5e-16), or GPUs (h100-8)."""
    text = name.lower().replace("v5litepod", "v5e").replace("v7x", "tpu7x")
    gpus = re.fullmatch(r"(.+)-([1-9]\d*)", text)
    if gpus and gpus[1] in GPUS:
        return Topology(name=name, generation=gpus[1], grid=(int(gpus[2]),))
    match = re.fullmatch(r"(?:([1-9]\d*)x)?(\w+)(?:-(\d+)|:([1-9]\d*(?:x[1-9]\d*)+))", text)
    if not match or match[2] not in TPUS:
        raise UserError(
            f"There is no slice {name!r}. Write GENERATION-SIZE, such as v6e-8 or h100-8, and several TPU slices as"
            f" 2xv5e-16. The generations are {', '.join(TPUS | GPUS)}."
        )
    slices, generation, size, grid_text = match.groups()
    chip = TPUS[generation]
    grid = [int(side) for side in grid_text.split("x")] if grid_text else _grid(name, chip, int(size))
    if len(grid) != chip.dimensions:
        raise UserError(f"There is no slice {name!r}: a grid of {generation} chips has {chip.dimensions} dimensions.")
    return Topology(name=name, generation=generation, grid=tuple(grid), slices=int(slices or 1))


def describe_mesh(shape: Mapping[str, int]) -> str:
    """Returns the axes that a mesh splits, as in "fsdp=4 tensor=2"."""
    return " ".join(f"{axis}={size}" for axis, size in shape.items() if size > 1) or "one device"


def _grid(name: str, chip: Chip, size: int) -> list[int]:
    """Returns the most even grid of chips for the `size` in a slice's name, which counts cores in some generations."""
    chips = size // chip.cores
    if size % chip.cores or chips < 1 or chips & (chips - 1):
        raise UserError(
            f"There is no slice {name!r}. The size must be a power of two, from {chip.cores}; or give a grid, such as"
            " v5p:4x4x12."
        )
    grid = [1] * chip.dimensions
    for doubling in range(chips.bit_length() - 1):
        grid[doubling % chip.dimensions] *= 2
    return sorted(grid) if chips > 4 else grid
