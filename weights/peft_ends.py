"""What a PEFT adapter holds of the embedding and the head.

Each may have a saved copy (`modules_to_save`, `save_embedding_layers`), LoRA factors, and rows for single tokens.
"""

import dataclasses
import math
import re
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from ..errors import UserError
from .family import Fields
from .safetensors_io import LazyTensor

ROWS = "token_adapter.trainable_tokens_delta"
# Where PEFT's wrappers keep the module's own weights. A module that has none keeps them at the top.
_TRAINED = ("modules_to_save.", "")
_WRAPPED = ("token_adapter.base_layer.", "base_layer.", "original_module.")


@dataclasses.dataclass(frozen=True)
class End:
    """The adapter's changes to the embedding or the head."""

    weight: LazyTensor | None = None
    bias: LazyTensor | None = None
    factors: tuple[LazyTensor, LazyTensor] | None = None  # A and B; an embedding's product is transposed
    scale: float = 0.0
    transposed: bool = False
    ids: tuple[int, ...] = ()
    rows: LazyTensor | None = None

    @property
    def replaces_all(self) -> bool:
        return bool(self.weight or self.factors)

    @property
    def vocab_size(self) -> int | None:
        """The number of tokens, where the tensors show it."""
        if self.weight or not self.factors:
            return self.weight.shape[0] if self.weight else None
        return self.factors[0].shape[1] if self.transposed else self.factors[1].shape[0]

    def matrix(self, base: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the whole matrix with all changes. `base` reads the base model's."""
        matrix = self.weight.read() if self.weight else base()
        if self.factors:
            a, b = (each.read().astype(np.float32) for each in self.factors)
            matrix = matrix + (a.T @ (self.scale * b.T) if self.transposed else (self.scale * b) @ a)
        if self.rows:
            matrix = matrix.astype(np.float32)
            matrix[list(self.ids)] = self.rows.read()
        return matrix

    def fits(self, vocab_size: int, width: int) -> bool:
        shapes: list[tuple[LazyTensor | None, tuple[int, ...]]]
        shapes = [(self.weight, (vocab_size, width)), (self.bias, (vocab_size,)), (self.rows, (len(self.ids), width))]
        if self.factors:
            rank, (out, inputs) = self.factors[0].shape[0], (width, vocab_size)[:: 1 if self.transposed else -1]
            shapes += zip(self.factors, [(rank, inputs), (out, rank)], strict=True)
        in_range = all(0 <= index < vocab_size for index in self.ids)
        return in_range and all(tensor is None or tensor.shape == shape for tensor, shape in shapes)


def take_ends(
    tensors: MutableMapping[str, LazyTensor], config: Fields, embed_module: str, head_module: str, *, tied: bool
) -> tuple[End, End | None]:
    """Takes the two modules' tensors out of `tensors`. The head is None if it still shares the embedding's matrix."""
    embed, under_embed = _take(tensors, config, embed_module, is_embedding=True)
    head, under_head = _take(tensors, config, head_module, is_embedding=False)
    if not tied:
        return embed, head
    # PEFT gives a module in modules_to_save a copy of its own, and the other one goes on with the shared matrix.
    shared = (embed.weight or head.weight) if config.get("ensure_weight_tying", False) else (under_embed or under_head)
    embed = dataclasses.replace(embed, weight=embed.weight or shared)
    head = dataclasses.replace(head, weight=head.weight or shared)
    if head.ids in ((), embed.ids):
        head = dataclasses.replace(head, ids=embed.ids, rows=embed.rows)
    if embed.weight and head.weight:
        same = np.array_equal(embed.weight.read(), head.weight.read())
    else:
        same = embed.weight is head.weight
    return embed, None if same and head.ids == embed.ids and not (embed.factors or head.factors) else head


def alpha_for(config: Fields, module: str) -> float:
    own = (alpha for key, alpha in config.get("alpha_pattern", {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(own, config.get("lora_alpha", 8))


def _take(
    tensors: MutableMapping[str, LazyTensor], config: Fields, module: str, is_embedding: bool
) -> tuple[End, LazyTensor | None]:
    """Returns the module's changes, and its weight from under any copy for `modules_to_save`."""

    def take(places: tuple[str, ...], kind: str) -> LazyTensor | None:
        return next(filter(None, [tensors.pop(f"{module}.{place}{kind}", None) for place in places]), None)

    trained, wrapped = take(_TRAINED, "weight"), take(_WRAPPED, "weight")
    end = End(weight=trained or wrapped, bias=take(_TRAINED + _WRAPPED, "bias"))
    names = [f"{module}.lora_embedding_{each}" if is_embedding else f"{module}.lora_{each}.weight" for each in "AB"]
    if all(name in tensors for name in names):
        a, b = map(tensors.pop, names)
        scale = alpha_for(config, module) / (math.sqrt(a.shape[0]) if config.get("use_rslora", False) else a.shape[0])
        end = dataclasses.replace(end, factors=(a, b), scale=scale, transposed=is_embedding)

    listed = config.values.get("trainable_token_indices") or {}
    if not isinstance(listed, dict):
        listed = {module: listed} if is_embedding else {}
    ids: Any = next((each for name, each in listed.items() if module.endswith(name)), [])
    if not isinstance(ids, list) or not all(type(index) is int for index in ids):
        raise UserError(f"{config.place}: trainable_token_indices must give lists of token ids, not {ids!r}.")
    rows = tensors.pop(f"{module}.{ROWS}", None)
    if rows and ids:  # a tied head may repeat the embedding's rows
        end = dataclasses.replace(end, ids=tuple(ids), rows=rows)
    elif is_embedding and (rows or ids):
        raise UserError(f"{config.place}: trainable_token_indices does not match the rows saved for {module}.")
    has_copy = any(module.endswith(name) for name in config.get("modules_to_save", []))
    return end, wrapped if has_copy else end.weight
