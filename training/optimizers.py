"""Optax's optimizers, set up to give only the direction of an update.

The step clips the gradient before the optimizer, and multiplies by the learning rate after it. The rate is thus an
argument of the compiled step, which need not be compiled again when the schedule changes.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import optax

from ..configs.base import OptimizerConfig
from ..errors import UserError, check_choice, suggest
from ..layers.parameters import Params, WeightSpec

log = logging.getLogger(__name__)

Transform: TypeAlias = optax.GradientTransformation
# For each name: Optax's function, its argument for the momentum's dtype, and the defaults that differ from Optax's.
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
    # Muon's updates are scaled to the size of Adam's, so that one rate serves both (arXiv 2502.16982).
    "muon": (optax.contrib.muon, "mu_dtype", {"consistent_rms": 0.2}),
}
# `optimizer.arguments` may not set these, because the rate and the weight decay are applied outside Optax's function.
_RESERVED_ARGUMENTS = (
    "learning_rate",
    "weight_decay",
    "weight_decay_rate",
    "weight_decay_mask",
    "adam_weight_decay",
    "adam_learning_rate",
)


def make_optimizer(
    config: OptimizerConfig, specs: Mapping[str, WeightSpec], decayed: Collection[str] | None = None
) -> Transform:
    """Returns the transform from a gradient to the direction of an update, with weight decay.

    `specs` describes the weights that train. `decayed` names those that decay, which by default are the matrices.
    """
    if config.eps < 1e-30:
        raise UserError(f"optimizer.eps is {config.eps}; it must be at least 1e-30.")
    try:
        direction = _make_direction(config)
        # Some bad arguments fail only in an update, so one is traced now.
        probe = jax.ShapeDtypeStruct((2, 2), "float32")
        jax.eval_shape(lambda weight: direction.update(weight, direction.init(weight), weight), probe)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer.arguments: {config.name} cannot use {dict(config.arguments)}: {error}") from error

    if config.name == "muon":  # it is for the blocks' matrices, and all other weights take Adam
        adam = optax.scale_by_adam(b1=config.b1, b2=config.b2, eps=config.eps)
        matrices = {name for name, spec in specs.items() if spec.is_matrix and name.startswith("blocks.")}
        direction = _by_layer({name: direction if name in matrices else adam for name in specs}, specs)
    elif config.name == "adafactor":
        direction = _by_layer(dict.fromkeys(specs, direction), specs)
    decay_mask = {name: spec.is_matrix if decayed is None else name in decayed for name, spec in specs.items()}
    return optax.chain(direction, optax.add_decayed_weights(config.weight_decay, decay_mask))


def _make_direction(config: OptimizerConfig) -> Transform:
    """Calls Optax's function with the config's arguments. The result has no learning rate, and the gradient's sign."""
    check_choice("optimizer.name", config.name, _OPTIMIZERS)
    make, dtype_argument, arguments = _OPTIMIZERS[config.name]
    parameters = inspect.signature(make).parameters
    if config.name != "muon":  # with Muon, these three keys are for the weights that take Adam
        defaults = OptimizerConfig()
        changed = [key for key in ("b1", "b2", "eps") if getattr(config, key) != getattr(defaults, key)]
        arguments = arguments | {key: getattr(config, key) for key in changed if key in parameters}
        if unused := [f"optimizer.{key}" for key in changed if key not in parameters]:
            log.warning("optimizer.name=%s does not use %s.", config.name, ", ".join(unused))
    if config.momentum_dtype != "auto":
        if not dtype_argument:
            raise UserError(f"optimizer.momentum_dtype: Optax's {config.name} has no such setting. Leave it at auto.")
        arguments = arguments | {dtype_argument: config.momentum_dtype}
    arguments = arguments | dict(config.arguments)

    allowed = [name for name in parameters if name not in _RESERVED_ARGUMENTS]
    for name in arguments:
        if name not in allowed:
            raise UserError(
                f"optimizer.name={config.name} takes no {name}.{suggest(name, allowed)}"
                f" In optimizer.arguments it takes {', '.join(allowed)}."
            )
    if "learning_rate" not in parameters:
        return make(**arguments)
    if config.name == "sgd" and not arguments:
        return optax.identity()
    return optax.chain(make(learning_rate=1.0, **arguments), optax.scale(-1.0))  # Optax's own rate flips the sign


def _by_layer(transforms: Mapping[str, Transform], specs: Mapping[str, WeightSpec]) -> Transform:
    """Applies each weight's transform to one layer, or one expert, at a time.

    Weights are stacked along those axes, but Muon and Adafactor must see each matrix on its own.
    """

    def over_stack(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in range(sum(axis in ("layers", "experts") for axis in specs[name].axes)):
            function = jax.vmap(function)
        return function

    def init(params: Params) -> Any:
        return {name: over_stack(name, transform.init)(params[name]) for name, transform in transforms.items()}

    def update(gradient: Any, state: Any, params: Any = None) -> Any:
        direction, new_state = {}, {}
        for name, transform in transforms.items():
            update_stack = over_stack(name, transform.update)
            direction[name], new_state[name] = update_stack(gradient[name], state[name], params[name])
        return direction, new_state

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
