"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from collections.abc import Mapping
from typing import Any

from ...layers.architecture import Architecture
from ..family import Family, Fields
from . import qwen2, qwen2_moe, qwen3


def architecture(config: Fields) -> Architecture:
    windows = (qwen2.window(config),)
    return qwen2.like_qwen(config, qk_norm="shared", windows=windows, experts=qwen2_moe.experts(config))


def export_fields(config: Mapping[str, Any], arch: Architecture) -> dict[str, Any]:
    """Returns num_experts. transformers 5 writes it as num_local_experts, which version 4 does not read."""
    return {"num_experts": arch.experts and arch.experts.count}


TENSORS = qwen3.TENSORS | qwen2_moe.TENSORS
FAMILY = Family("qwen3_moe", "Qwen3MoeForCausalLM", architecture, TENSORS, export_fields=export_fields)
