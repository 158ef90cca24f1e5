"""Which of a model's weights are something else than plain arrays that train."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jax.typing import DTypeLike

from ..kernels import quant_tpu
from ..kernels.quant_formats import Format
from ..kernels.quant_matmul import MOST_GPU_ROWS
from ..sharding import Layout
from .context import Context
from .decoder import Decoder
from .lora import Lora
from .parameters import Params, Spec, abstract, specs
from .quantized import quantized_like
from .rounded import Rounded, StraightThrough


@dataclasses.dataclass(frozen=True)
class WeightPlan:
    """Everything goes by the weights' names. `weights/selection.py` makes one from a config."""

    lora: Lora | None = None
    frozen: frozenset[str] = frozenset()
    quantized: Mapping[str, Format] = dataclasses.field(default_factory=dict)  # held so; they must be frozen
    rounded: Mapping[str, str | Format] = dataclasses.field(default_factory=dict)  # a kind of arithmetic, or a format
    pruned: tuple[str, ...] = ()
    frozen_layers: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # true along the stacked axes
    decayed: frozenset[str] | None = None  # None for the matrices

    def specs(self, model: Decoder) -> dict[str, Spec]:
        """The model's, and its adapter's."""
        own = specs(model)
        return own | (self.lora.specs(own) if self.lora else {})

    def like(self, model: Decoder, layout: Layout, dtype: DTypeLike, vector_dtype: DTypeLike | None = None) -> Params:
        """The shapes, dtypes and shardings of what is held."""
        every = self.specs(model)
        return abstract(every, layout, dtype, vector_dtype) | {
            name: quantized_like(every[name].shape, every[name].axes, layout, format, dtype)
            for name, format in self.quantized.items()
        }

    def assemble(self, params: Params) -> Params:
        """What is held -> what the model multiplies by."""
        params = params | {
            name: Rounded(params[name], how, name) if isinstance(how, str) else StraightThrough(params[name], how)
            for name, how in self.rounded.items()
        }
        return self.lora.apply(params) if self.lora else params


def describe_formats(formats: Mapping[str, Format], context: Context) -> str:
    """For the log: what the weights are held in, and what multiplies by them."""
    format, platform = next(iter(formats.values())), context.layout.platform
    tiled = platform == "cpu" or (platform == "tpu" and quant_tpu.takes(format, context.dtype))
    how = "tile by tile" if tiled else "a matrix at a time"
    if context.matmuls and not format.int8_activations:
        how = f"by Triton's kernel, or beyond {MOST_GPU_ROWS} tokens a matrix at a time"
    return (
        f"{len(formats)} stacks of weights are held in {format.kind}, in blocks of {format.block}, and expanded {how}."
    )
