"""The GPU that the Triton kernels are built for, and their block sizes on it. This needs no Triton."""

import dataclasses
import importlib.util
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from ..errors import UserError, check_choice

INTERPRETER = "interpreter"


class Tile(NamedTuple):
    """In attention m counts queries, n keys, and k the most parts of a context. In a matmul, [m, k] meets [k, n]."""

    m: int
    n: int
    k: int
    warps: int
    stages: int  # loads that are in flight at a time


# For heads of up to 128. They are chosen to fit shared memory and registers; none has been timed on hardware.
_AMPERE = {
    "flash": Tile(128, 64, 1, 8, 3),
    "flash_dq": Tile(128, 32, 1, 8, 3),
    "flash_dkv": Tile(32, 128, 1, 8, 2),
    "paged_decode": Tile(16, 64, 16, 4, 2),
    "paged_prefill": Tile(64, 64, 1, 4, 2),
    "grouped": Tile(128, 128, 32, 4, 4),
    "grouped_outer": Tile(128, 128, 32, 4, 4),
    "quantized": Tile(64, 64, 64, 4, 3),
}
_HOPPER = _AMPERE | {
    "flash_dq": Tile(128, 64, 1, 8, 3),
    "flash_dkv": Tile(32, 128, 1, 8, 3),
    "grouped": Tile(128, 256, 64, 8, 3),
    "grouped_outer": Tile(128, 256, 64, 8, 3),
}
_SMALL = {name: tile._replace(stages=2) for name, tile in _AMPERE.items()}  # for about 100 KB of shared memory
_CDNA = _SMALL | {
    "flash": Tile(128, 32, 1, 4, 1),
    "flash_dq": Tile(128, 32, 1, 4, 1),
    "flash_dkv": Tile(32, 128, 1, 4, 1),
    "paged_decode": Tile(16, 64, 16, 4, 1),
    "paged_prefill": Tile(64, 64, 1, 4, 1),
    "grouped": Tile(128, 128, 64, 4, 2),
}
TILES = {"sm_80": _AMPERE, "sm_90": _HOPPER, "sm_100": _HOPPER, "gfx942": _CDNA}


@dataclasses.dataclass(frozen=True)
class Gpu:
    architecture: str  # such as sm_90 or gfx942; or INTERPRETER, which runs on the host
    overrides: tuple[tuple[str, Tile], ...] = ()

    def tile(self, kernel: str, head_dim: int = 0) -> Tile:
        if own := dict(self.overrides).get(kernel):
            return own
        tile = TILES.get(self.architecture, _CDNA if self.architecture.startswith("gfx") else _SMALL)[kernel]
        if head_dim <= 128:
            return tile
        m, n = (max(size // 2, 16) for size in tile[:2])
        return tile._replace(m=m, n=n, stages=min(tile.stages, 2))

    def takes(self, dtype: DTypeLike) -> bool:
        return self.architecture == INTERPRETER or jnp.dtype(dtype).itemsize == 2

    def obstacle(self, dtype: DTypeLike, runs: bool = True) -> str:
        """Why the kernels cannot serve a job in `dtype`; empty if they can. A plan needs no Triton."""
        kind, _, number = self.architecture.partition("_")
        if kind == "sm" and int(number) < 80:
            return f"they need compute capability 8.0 or more, and this GPU is {self.architecture}"
        if not self.takes(dtype):
            return f"they multiply in bfloat16 or float16, and model.dtype is {jnp.dtype(dtype)}"
        packages = ["triton", *["jax_triton"] * (self.architecture != INTERPRETER)]
        if runs and not all(map(importlib.util.find_spec, packages)):
            return "they need two more packages: pip install triton jax-triton"
        return ""


def read_tiles(tiles: Mapping[str, Any]) -> tuple[tuple[str, Tile], ...]:
    """From `model.tiles`."""
    for name, sizes in tiles.items():
        check_choice("A key of model.tiles", name, _AMPERE)
        whole = isinstance(sizes, list | tuple) and len(sizes) == 5 and all(type(n) is int and n > 0 for n in sizes)
        if (
            not whole
            or any(n & (n - 1) for n in sizes[:4])
            or sizes[3] > 16
            or min(sizes[: 2 if "flash" in name or "paged" in name else 3]) < 16
        ):
            raise UserError(
                f"model.tiles.{name} is {sizes!r}; it must be (m, n, k, warps, stages), such as {tuple(_AMPERE[name])}."
                " The first four are powers of two; a block has at least 16, and there are at most 16 warps."
            )
    return tuple((name, Tile(*sizes)) for name, sizes in sorted(tiles.items()))


def power_of_two(size: int) -> int:
    """The least that holds `size`, and at least the 16 that a matrix instruction needs."""
    return max(1 << (size - 1).bit_length(), 16)
