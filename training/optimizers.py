"""Optax's optimizers, as the direction of an update. The step clips the gradient before it, and applies the rate after.

The rate is thus an argument of the compiled step, which stays in the cache when the schedule changes.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import optax

from ..configs.base import OptimizerConfig
from ..errors import UserError, check_choice, suggest
from ..layers.parameters import Params, Spec

Transform: TypeAlias = optax.GradientTransformation
# Each with the name of its argument for the momentum's dtype, and our defaults.
_OPTIMIZERS: dict[str, tuple[Callable[..., Transform], str, dict[str, Any]]] = {
    "adamw": (optax.scale_by_adam, "mu_dtype", {}),
    # As in transformers' Trainer, every matrix is factored, and the rate is not multiplied by the weights' size.
    "adafactor": (
        optax.adafactor,
        "dtype_momentum",
        {"multiply_by_parameter_scale": False, "min_dim_size_to_factor": 0},
    ),
    "lion": (optax.scale_by_lion, "mu_dtype", {}),
    "rmsprop": (optax.rmsprop, "", {}),
    "sgd": (optax.sgd, "accumulator_dtype", {}),
    # Its updates get the size of Adam's, so that one rate serves both (arXiv 2502.16982).
    "muon": (optax.contrib.muon, "mu_dtype", {"consistent_rms": 0.2}),
}
_OURS = (
    "learning_rate",
    "weight_decay",
    "weight_decay_rate",
    "weight_decay_mask",
    "adam_weight_decay",
    "adam_learning_rate",
)


def make_optimizer(
    config: OptimizerConfig, specs: Mapping[str, Spec], decayed: Collection[str] | None = None
) -> Transform:
    """`specs` are those of the weights that train. By default the matrices decay."""
    if config.eps < 1e-30:
        raise UserError(f"optimizer.eps is {config.eps}; it must be at least 1e-30.")
    try:
        direction, probe = _direction(config), jax.ShapeDtypeStruct((2, 2), "float32")
        jax.eval_shape(lambda weight: direction.update(weight, direction.init(weight), weight), probe)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer.arguments: {config.name} cannot use {dict(config.arguments)}: {error}") from error
    if config.name == "muon":  # for the blocks' matrices only
        adam = optax.scale_by_adam(config.b1, config.b2, config.eps)
        hidden = {name for name, spec in specs.items() if spec.is_matrix and name.startswith("blocks.")}
        direction = _by_layer({name: direction if name in hidden else adam for name in specs}, specs)
    elif config.name == "adafactor":
        direction = _by_layer(dict.fromkeys(specs, direction), specs)
    mask = {name: spec.is_matrix if decayed is None else name in decayed for name, spec in specs.items()}
    return optax.chain(direction, optax.add_decayed_weights(config.weight_decay, mask))


def _direction(config: OptimizerConfig) -> Transform:
    check_choice("optimizer.name", config.name, _OPTIMIZERS)
    make, dtype_argument, arguments = _OPTIMIZERS[config.name]
    defaults, parameters = OptimizerConfig(), inspect.signature(make).parameters
    if config.name != "muon":  # there they are for the weights that take Adam
        changed = [key for key in ("b1", "b2", "eps") if getattr(config, key) != getattr(defaults, key)]
        arguments = arguments | {key: getattr(config, key) for key in changed if key in parameters}
        if unused := [f"optimizer.{key}" for key in changed if key not in parameters]:
            logging.getLogger(__name__).warning("optimizer.name=%s does not use %s.", config.name, ", ".join(unused))
    if config.momentum_dtype != "auto":
        if not dtype_argument:
            raise UserError(f"optimizer.momentum_dtype: Optax's {config.name} has no such setting.")
        arguments = arguments | {dtype_argument: config.momentum_dtype}
    arguments = arguments | dict(config.arguments)
    allowed = [name for name in parameters if name not in _OURS]
    if unknown := next((name for name in arguments if name not in allowed), None):
        raise UserError(
            f"optimizer.name={config.name} takes no {unknown}.{suggest(unknown, allowed)}"
            f" In optimizer.arguments it takes {', '.join(allowed)}."
        )
    if "learning_rate" not in parameters:
        return make(**arguments)
    if config.name == "sgd" and not arguments:
        return optax.identity()
    return optax.chain(make(learning_rate=1.0, **arguments), optax.scale(-1.0))


def _by_layer(transforms: Mapping[str, Transform], specs: Mapping[str, Spec]) -> Transform:
    """Gives each transform one layer's, or one expert's, weight at a time, as in a model without stacks."""

    def over_stack(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in range(sum(axis in ("layers", "experts") for axis in specs[name].axes)):
            function = jax.vmap(function)
        return function

    def init(params: Params) -> Any:
        return {name: over_stack(name, each.init)(params[name]) for name, each in transforms.items()}

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        pairs = {
            name: over_stack(name, each.update)(updates[name], state[name], params[name])
            for name, each in transforms.items()
        }
        return tuple({name: pair[index] for name, pair in pairs.items()} for index in range(2))

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
