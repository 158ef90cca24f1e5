"""A weight is anything that can multiply: a plain array, or a pytree with the interface of `Weight`."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from ..kernels.gpu import Gpu
from ..sharding import Axes, Layout


class MatmulOptions(NamedTuple):
    """What a weight may need to know of a product, beside its other operand."""

    dtype: DTypeLike  # of the result
    platform: str | Gpu = "cpu"  # that the program is compiled for; a `Gpu` asks for Triton's matmuls
    layout: Layout | None = None  # None where the operands are already one device's
    axes: Axes = (None, None)  # the weight's: out, in
    tag: jax.Array | None = None  # uint32 per token: in training a seed for its noise, in serving its adapter
    sizes: jax.Array | None = None  # of the runs of rows, where the weight is a stack of experts
    first_column: jax.Array | int = 0  # of x, where it is one device's share of the inputs
    layer: jax.Array | int = 0


class Weight(abc.ABC):
    """A matrix [..., out, in] in another form. Its arrays all begin with the stacked axes, so a scan can slice it."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> Any: ...

    @abc.abstractmethod
    def materialize(self) -> jax.Array:
        """The plain array that it stands for."""

    @abc.abstractmethod
    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        """x [..., in] times the weight, as [..., out]."""

    def __getitem__(self, ids: jax.Array) -> jax.Array:
        """Rows, as an embedding looks them up."""
        return self.materialize()[ids]

    def rows(self, start: jax.Array, count: int) -> Any:
        """A run of rows, as a weight or an array."""
        return jax.lax.dynamic_slice_in_dim(self.materialize(), start, count)

    def for_experts(self, axes: Axes) -> tuple[Any, list[Axes]]:
        """Returns the experts as a weight that takes `MatmulOptions.sizes`, and each of its arrays' logical axes."""
        return self.materialize(), [axes]


def is_weight(value: Any) -> bool:
    return isinstance(value, Weight)


def axes_of(weight: Any, axes: Axes) -> tuple[Any, list[Axes]]:
    return weight.for_experts(axes) if is_weight(weight) else (weight, [axes])


def materialize(tree: Any) -> Any:
    return jax.tree.map(lambda each: each.materialize() if is_weight(each) else each, tree, is_leaf=is_weight)


def takes_weights(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a JAX function take any `Weight` where it expects an array. Under `jit`, it is expanded where it is used."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return function(*materialize(args), **materialize(kwargs))

    return wrapped
