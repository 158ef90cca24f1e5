"""Low-rank adaptation (arXiv 2106.09685): y = W x + scale · B A dropout(x), with W frozen."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..sharding import Axes
from . import noise
from .dense import matmul
from .parameters import Params, Spec
from .token_rows import TokenRows
from .weight import MatmulOptions, Weight, axes_of, materialize


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["base", "a", "b"], meta_fields=["scale", "dropout", "name", "owners"]
)
@dataclasses.dataclass(frozen=True)
class Adapted(Weight):
    base: Any
    a: jax.Array  # [..., rank, in]
    b: jax.Array  # [..., out, rank]
    scale: float = 1.0
    dropout: float = 0.0
    name: str = ""  # seeds the dropout
    # Several adapters may lie side by side along the rank. A token then takes the part whose owner is its tag.
    owners: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    def materialize(self) -> jax.Array:
        assert self.owners is None, "a bank of adapters is no one matrix"
        return (materialize(self.base) + self.scale * jnp.matmul(self.b, self.a, precision="highest")).astype(
            self.dtype
        )

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        kept, gate = x, self.scale
        if self.dropout and use.tag is not None:
            kept = jnp.where(
                noise.uniform(noise.seeds(use, self.name), x.shape[-1], use.first_column) < self.dropout, 0, x
            )
            gate /= 1 - self.dropout
        low = gate * matmul(kept, self.a, use._replace(dtype=x.dtype, axes=(None, use.axes[1])))
        if self.owners is not None:
            assert use.tag is not None
            low = jnp.where(use.tag[..., None] == np.array(self.owners, np.uint32), low, 0)
        return matmul(x, self.base, use) + matmul(low, self.b, use._replace(axes=(use.axes[0], None)))

    def for_experts(self, axes: Axes) -> tuple[Any, Any]:
        *stack, out, inputs = axes
        base, base_axes = axes_of(self.base, axes)
        return dataclasses.replace(self, base=base), [*base_axes, (*stack, None, inputs), (*stack, out, None)]


@dataclasses.dataclass(frozen=True)
class Lora:
    """What an adapter is, apart from its weights, which are MODULE.lora_a, MODULE.lora_b and MODULE.rows."""

    # Modules that a family stores as one matrix, such as q, k and v, are one group and share its first member's A.
    groups: tuple[tuple[str, ...], ...]
    rank: int
    alpha: float
    stabilized: bool = False  # arXiv 2312.03732
    dropout: float = 0.0
    whole: tuple[str, ...] = ()  # weights that the adapter replaces
    tokens: tuple[tuple[str, tuple[int, ...]], ...] = ()  # embed.weight or head.weight, and the rows that it replaces

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Lora":
        """Undoes `dataclasses.asdict`, whose tuples JSON has made lists."""

        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return cls(**{name: frozen(value) for name, value in fields.items()})

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.stabilized else self.rank)

    @property
    def factors(self) -> dict[str, tuple[str, str]]:
        """The names of A and B, by the name of the weight that they adapt."""
        return {f"{each}.weight": (f"{group[0]}.lora_a", f"{each}.lora_b") for group in self.groups for each in group}

    def specs(self, model: Mapping[str, Spec]) -> dict[str, Spec]:
        """A starts with the variance that PEFT gives it, and B at zero."""
        specs = {}
        for name, (a, b) in self.factors.items():
            (*stack, out, inputs), (*stack_axes, out_axis, in_axis) = model[name].shape, model[name].axes
            specs[a] = Spec((*stack, self.rank, inputs), (*stack_axes, None, in_axis), std=(3 * inputs) ** -0.5)
            specs[b] = Spec((*stack, out, self.rank), (*stack_axes, out_axis, None), zero_matrix=True)
        for name, ids in self.tokens:  # these start as the model's own
            specs[rows_name(name)] = Spec((len(ids), model[name].shape[1]), (None, "embed"), model[name].std)
        return specs

    def apply(self, params: Params) -> Params:
        adapted = {
            name: Adapted(params[name], params[a], params[b], self.scale, self.dropout, a)
            for name, (a, b) in self.factors.items()
        }
        rows = {name: TokenRows(params[name], params[rows_name(name)], ids) for name, ids in self.tokens}
        return params | adapted | rows


def rows_name(weight: str) -> str:
    """Returns the name of an adapter's rows for the embedding's or the head's weight."""
    return f"{weight.removesuffix('.weight')}.rows"
