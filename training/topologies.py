"""TPU slices by name, as devices that can be compiled for on a machine that has none."""

import dataclasses
import importlib.util
import math
import os
import re

import jax
from jax.experimental import topologies

from ..errors import UserError

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    memory: int  # bytes of HBM per device that a program may use
    cores: int  # what one chip adds to the number in a slice's name
    dimensions: int  # of the slice's grid


CHIPS = {
    "v4": Chip(int(30.75 * GIB), 2, 3),
    "v5e": Chip(int(15.75 * GIB), 1, 2),
    "v5p": Chip(int(95.0 * GIB), 2, 3),
    "v6e": Chip(int(31.25 * GIB), 1, 2),
}


def find_slice(name: str) -> tuple[Chip, list[jax.Device]]:
    """`name` is Cloud TPU's, such as v6e-8, or a grid of chips, such as v5p:4x4x8."""
    match = re.fullmatch(r"(\w+)(?:-(\d+)|:(\d+(?:x\d+)+))", name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise UserError(
            f"--plan={name}: write a slice as GENERATION-SIZE, such as v6e-8. The generations are {', '.join(CHIPS)}."
        )
    chip = CHIPS[match[1]]
    grid = [int(size) for size in match[3].split("x")] if match[3] else _grid(name, chip, int(match[2]))
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('--plan needs the TPU compiler, which runs on Linux without a TPU: pip install "jax[tpu]"')

    # Without these, the library asks a cloud metadata server about the machine and locks it against other processes.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    for variable, value in {
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }.items():
        os.environ.setdefault(variable, value)
    host = {"chips_per_host_bounds": (*grid, 1)[:3]} if math.prod(grid) < 4 else {}
    try:
        return chip, topologies.get_topology_desc(f"{match[1]}:{'x'.join(map(str, grid))}", "tpu", **host).devices
    except RuntimeError as error:
        raise UserError(f"--plan={name}: the TPU compiler knows no such slice: {error}") from error


def _grid(name: str, chip: Chip, size: int) -> list[int]:
    """The most even grid of that many chips."""
    chips = size // chip.cores
    if size % chip.cores or chips < 1 or chips & (chips - 1):
        raise UserError(
            f"--plan={name}: the size must be a power of two, from {chip.cores}; or give a grid (v5p:4x4x12)."
        )
    grid = [1] * chip.dimensions
    for doubling in range(chips.bit_length() - 1):
        grid[doubling % chip.dimensions] *= 2
    return sorted(grid) if chips > 4 else grid
