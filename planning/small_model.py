"""Makes a model of the same family and features as a given one, but small enough to train on a laptop."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..layers.architecture import Architecture
from ..layers.decoder import Decoder
from ..layers.parameters import specs
from ..weights.family import read_architecture
from ..weights.json_files import write_json
from ..weights.mapping import Index, export_tensors
from ..weights.model_source import ModelSource
from ..weights.safetensors_io import write_tensors
from ..weights.tokenizer_files import source_tokenizer

HEADS = 4
HEAD_DIM = 16
MLP_SIZE = 128
EXPERTS = 4

# The names that the families give each size in config.json.
_FIELD_NAMES = {
    "layers": ("num_hidden_layers", "n_layers", "n_layer"),
    "hidden": ("hidden_size", "d_model", "n_embd", "n_embed"),
    "heads": ("num_attention_heads", "n_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "kv_n_heads"),
    "head_dim": ("head_dim", "query_pre_attn_scalar"),
    "mlp": (
        "intermediate_size",
        "ffn_hidden_size",
        "n_inner",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    ),
    "experts": ("num_local_experts", "num_experts", "moe_num_experts"),
    "active_experts": ("num_experts_per_tok", "moe_top_k"),
}


def small_fields(source: ModelSource, stages: int = 1, keep_depth: bool = False) -> dict[str, Any]:
    """Returns the fields of the source's config.json that must change to shrink it. The vocabulary stays whole.

    Heads and experts can still be split in two, and the layers among `stages` pipeline stages.
    """
    arch = source.arch
    # LongRoPE lists a factor for each pair of a head's dimensions.
    head_dim = arch.head_dim if any(rope.kind == "longrope" for rope in arch.ropes) else HEAD_DIM
    sizes = {
        "layers": arch.num_layers if keep_depth else _min_depth(arch, stages),
        "hidden": HEADS * head_dim,
        "heads": HEADS,
        "kv_heads": HEADS if arch.num_kv_heads == arch.num_heads else min(arch.num_kv_heads, HEADS // 2),
        "head_dim": head_dim,
        "mlp": MLP_SIZE,
        "experts": EXPERTS,
        "active_experts": min(arch.experts.active, EXPERTS // 2) if arch.experts else 0,
    }
    values = {name: sizes[size] for size, names in _FIELD_NAMES.items() for name in names}
    if source.config.get("layer_types"):
        values["layer_types"] = source.config["layer_types"][: sizes["layers"]]

    def shrink(fields: Mapping[str, Any]) -> dict[str, Any]:
        small = dict(fields)
        for name, value in fields.items():
            if isinstance(value, dict):
                small[name] = shrink(value)
            elif value and name in values:  # a field that is null or 0 turns something off, and stays so
                small[name] = values[name]
        return small

    changes = {name: value for name, value in shrink(source.config).items() if value != source.config[name]}
    _, small_arch = read_architecture(source.config | changes, source.name)
    if small_arch.head_dim != head_dim:  # config.json does not set it, and the family has a fixed default
        changes["head_dim"] = head_dim
    return changes


def write_small_model(source: ModelSource, folder: Path, stages: int = 1, keep_depth: bool = False) -> None:
    """Writes a Hugging Face folder with the source's own tokenizer, and random weights of the small sizes."""
    source = source.resized_from or source  # the small job adds its tokens itself
    config = source.config | small_fields(source, stages, keep_depth)
    family, arch = read_architecture(config, f"the small copy of {source.name}")
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", source.generation_config)
    write_tensors(folder, export_tensors(_RandomWeights.draw(arch), family, arch, "bfloat16"), shard_bytes=2**30)
    if tokenizer := source_tokenizer(source):
        tokenizer.save(folder)


def _min_depth(arch: Architecture, stages: int) -> int:
    """Returns the fewest first layers that include every kind of layer, with two or more for each stage."""
    ropes = arch.ropes or (None,)
    kinds = [
        (arch.windows[layer % len(arch.windows)], ropes[layer % len(ropes)], arch.experts_in(layer))
        for layer in range(arch.num_layers)
    ]
    if stages > 1 and len(arch.layer_stacks) > 1:  # a shorter model's longest run might not divide among the stages
        return arch.num_layers
    depth = max(2 * stages, *(kinds.index(kind) + 1 for kind in kinds))
    return min(depth + -depth % stages, arch.num_layers)


@dataclasses.dataclass(frozen=True)
class _RandomWeights:
    """Freshly initialised weights, with the interface `WeightReader` that an export reads."""

    arrays: dict[str, np.ndarray]

    @classmethod
    def draw(cls, arch: Architecture) -> "_RandomWeights":
        generator = np.random.default_rng(0)
        all_specs = specs(Decoder(arch))
        return cls({name: generator.normal(spec.fill, spec.std, spec.shape) for name, spec in all_specs.items()})

    def dtype(self, name: str) -> np.dtype:
        return self.arrays[name].dtype

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        return self.arrays[name][index].astype(dtype)
