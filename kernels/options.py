"""The static settings that every attention kernel takes."""

import dataclasses

from .gpu import Gpu


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    """Settings fixed at compile time. Whatever may differ between scanned layers is an argument of `attention`."""

    kernel: str  # one of `choice.KERNELS` other than "auto"
    scale: float  # multiplies q·k
    soft_cap: float | None = None  # logit -> cap * tanh(logit / cap)
    block_q: int = 0  # queries in a block; 0 takes the kernel's default
    block_k: int = 0  # keys in a block; 0 takes the kernel's default
    interpret: bool = False  # run a Pallas kernel as ordinary JAX, without its accelerator
    ring: tuple[str, ...] = ()  # the mesh axes over which a row is split; the call must then be within shard_map
    gpu: Gpu | None = None  # for the Triton kernels
    platform: str = "cpu"  # the platform for which the plain-JAX kernels tune themselves
    dropout: float = 0.0  # the share of attention weights that are dropped, in a call that gives seeds
