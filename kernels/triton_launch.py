"""The description of one launch of a Triton kernel, which a GPU and the interpreter both run."""

import dataclasses
from typing import Any

import jax

from .gpu import TileConfig


@dataclasses.dataclass(frozen=True)
class KernelLaunch:
    """Everything about a kernel's launch except its input arrays."""

    kernel: Any  # a function under `triton.jit`
    grid: tuple[int, ...]
    tile: TileConfig  # gives the numbers of warps and stages
    constants: Any  # a frozen dataclass, which the kernel receives as `C`
    outputs: tuple[jax.ShapeDtypeStruct, ...]  # elements that the kernel does not write are undefined
