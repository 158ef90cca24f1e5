"""Which kernels a job gets, by the config and by the platform that it is compiled for."""

import functools
import logging
from typing import NamedTuple

import jax.numpy as jnp

from ..errors import UserError, suggest
from . import flash_tpu, triton_check
from .dropout import WITH_DROPOUT
from .gpu import INTERPRETER, Gpu

KERNELS = ("auto", "reference", "blockwise", "flash", "triton", "cudnn")
MATMULS = ("auto", "triton", "xla")


class Needs(NamedTuple):
    """What a job asks of a kernel."""

    head_dim: int
    dtype: jnp.dtype = jnp.dtype("bfloat16")
    gpu: Gpu = Gpu(INTERPRETER)
    runs: bool = True  # false in a plan
    blocks: tuple[int, int] = (0, 0)
    capped: bool = False
    alibi: bool = False
    ring: bool = False
    dropout: bool = False  # of attention weights


def choose_attention(requested: str, platform: str, needs: Needs) -> str:
    """The kernel that `model.attention` stands for."""
    _check("model.attention", requested, KERNELS)
    if needs.dropout and requested not in WITH_DROPOUT:
        if requested != "auto":
            raise UserError(
                f"model.attention={requested} cannot apply this model's attention dropout. Use auto, or set"
                " model.dropout=off."
            )
        if platform != "cpu":
            _warn_once(
                "This model's attention dropout needs the blockwise kernel, which is plain JAX. With model.dropout=off"
                f" it gets the {platform.upper()}'s own."
            )
        return "blockwise"
    if requested == "auto" and platform == "gpu":
        requested = _unless_hindered("triton", "blockwise", _against_triton(platform, needs))
    elif requested == "auto":
        requested = "flash" if platform == "tpu" else "blockwise"
    if requested == "flash":
        if platform not in ("tpu", "cpu"):
            raise UserError(f"model.attention=flash is a TPU kernel and cannot run on {platform}; use auto.")
        flash_tpu.check_head_dim(needs.head_dim)
    against = {"triton": _against_triton, "cudnn": _against_cudnn}.get(requested)
    if against and (reason := against(platform, needs)):
        raise UserError(f"model.attention={requested} cannot serve this job: {reason}. Use auto.")
    if requested == "triton" and any(size and (size < 16 or size & (size - 1)) for size in needs.blocks):
        raise UserError("For Triton's attention, model.block_q and model.block_k must be powers of two, from 16.")
    if requested == "triton" and platform == "gpu" and needs.runs:
        triton_check.check_attention(needs.gpu, needs.dtype, needs.head_dim)
    return requested


def choose_matmul(requested: str, platform: str, needs: Needs) -> Gpu | None:
    """The GPU, where experts and quantized weights are multiplied by Triton's kernels."""
    _check("model.matmul", requested, MATMULS)
    reason = _against_triton(platform, needs._replace(head_dim=0))
    if requested == "triton" and reason:
        raise UserError(f"model.matmul=triton cannot serve this job: {reason}. Use auto.")
    if requested == "auto" and platform == "gpu":
        requested = _unless_hindered("triton", "xla", reason)
    if requested == "triton" and platform == "gpu" and needs.runs:
        triton_check.check_matmul(needs.gpu, needs.dtype)
    return needs.gpu if requested == "triton" else None


def _check(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{key} is {value!r}; use one of {', '.join(choices)}.{suggest(value, choices)}")


def _unless_hindered(best: str, other: str, reason: str) -> str:
    if reason:
        _warn_once(f"This GPU gets plain JAX in place of Triton's kernels: {reason}.")
    return other if reason else best


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


def _against_triton(platform: str, needs: Needs) -> str:
    if platform not in ("gpu", "cpu"):
        return f"they run on a GPU, or interpreted on a CPU, and not on {platform}"
    if needs.head_dim > 256:
        return f"they take heads of up to 256, and the model's have {needs.head_dim}"
    return needs.gpu.obstacle(needs.dtype, needs.runs)


def _against_cudnn(platform: str, needs: Needs) -> str:
    kind, _, number = needs.gpu.architecture.partition("_")
    if platform != "gpu" or kind != "sm" or int(number) < 80:
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    widest = 128 if int(number) < 90 else 256
    reasons = {
        f"it takes bfloat16 or float16, and model.dtype is {needs.dtype}": needs.dtype.itemsize != 2,
        f"it takes heads that are multiples of 8 up to {widest}": needs.head_dim % 8 or needs.head_dim > widest,
        "it has no soft cap on the logits": needs.capped,
        "it has no ALiBi": needs.alibi,
        "it cannot be part of a ring (mesh.context)": needs.ring,
        "it chooses its own blocks (model.block_q, model.block_k)": any(needs.blocks),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")
