"""The compiled side of a job. It needs no weights or data, so training and the planner build the very same one."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from ..errors import UserError
from ..inputs.packing import Packer, Rows, Shape, field_sizes
from ..inputs.shapes import Shapes
from ..layers.architecture import NO_DROPOUT, Architecture, Dropout
from ..layers.context import make_context
from ..layers.decoder import Decoder
from ..layers.forms import Forms
from ..layers.parameters import Params
from ..runtime import compiler_options
from ..sharding import Layout
from .objective import Batch, Mean, Means, Objective
from .optimizers import make_optimizer
from .step import Fixed, Scorer, State, Step

log = logging.getLogger(__name__)


class Model(NamedTuple):
    arch: Architecture
    forms: Forms
    dtype: str = "auto"  # in place of model.dtype


class Program:
    def __init__(
        self, config: ConfigDict, layout: Layout, objective: Objective, policy: Model, reference: Model | None
    ):
        """`reference` is None where the objective has none. The weights that its forms freeze are the policy's."""
        self.layout, self.max_length, self.objective = layout, config.data.max_length, objective
        self.batch_size = config.train.batch_size * (self.objective.group or 1)  # in examples
        self.precomputes = "precompute_reference" in self.objective.keys and config.objective.precompute_reference
        self.completion_tokens = config.sampling.max_tokens or self.max_length  # the most, in a rollout
        self.beside: dict[str, int] = {}  # bytes per device of what else the job keeps there, by name

        def scorer(arch: Architecture, forms: Forms, dtype: str, dropout: Dropout = NO_DROPOUT) -> Scorer:
            if arch.learned_positions and config.data.max_length > arch.max_positions:
                raise UserError(f"data.max_length must be at most {arch.max_positions}, the model's last position.")
            settings = config.model if dtype == "auto" else ConfigDict({**config.model, "dtype": dtype})
            context = make_context(settings, arch, layout, config.train.pipeline_rows, dropout)
            return Scorer(Decoder(arch), context, self.objective.sequences, forms)

        drops = objective.uses_dropout if config.model.dropout == "auto" else config.model.dropout == "on"
        self.policy = scorer(*policy, dropout=policy.arch.dropout if drops and not config.eval.only else NO_DROPOUT)
        self.reference = scorer(*reference) if reference else None
        self.context = self.policy.context
        self.packer = _packer(config, self.objective, self.policy, reference and reference.arch)
        self.multiple = 16 if layout.platform == "cpu" else 128  # of a row's capacities

        params, self.frozen_like, self.reference_like = _weights_like(config.model, self.policy, self.reference)
        self.fixed_like = Fixed(self.frozen_like, None if self.precomputes else self.reference_like)
        specs, whole = policy.forms.specs(self.policy.model), layout.sharding()
        optimizer = make_optimizer(config.optimizer, {name: specs[name] for name in params}, policy.forms.decayed)
        router_weights = {"balance_loss": config.moe.balance_weight, "router_z_loss": config.moe.z_weight}
        self._scales = self.context.dtype == jnp.float16
        step = Step(
            policy=self.policy,
            reference=self.reference,
            objective=self.objective,
            optimizer=optimizer,
            clip_norm=config.optimizer.clip_norm,
            router_weights=router_weights,
            same_row=self.packer.same_row(),
            offloaded=config.optimizer.offload,
            loss_scale=config.train.loss_scale if self._scales else 0.0,
            lean=config.log.lean,
        )
        moments = _placed(jax.eval_shape(step.init_optimizer, params), params, whole, config.optimizer.offload)
        gradient = step.replicas.gradient_like(params)
        self.state_like = State(params, moments, gradient)

        state = jax.tree.map(lambda each: each.sharding, self.state_like)
        jit = functools.partial(jax.jit, compiler_options=compiler_options(layout))
        self.init_optimizer = jit(step.init_optimizer, out_shardings=state.optimizer)
        self.zeros = jit(lambda: optax.tree.zeros_like(gradient), out_shardings=state.gradient)
        # Clearing within `update` would make the compiler copy the gradient first.
        self.clear = jit(optax.tree.zeros_like, donate_argnums=0, keep_unused=True, out_shardings=state.gradient)
        self.accumulate = jit(step.accumulate, donate_argnums=0, out_shardings=(state.gradient, whole))
        self.update = jit(step.update, donate_argnums=0, out_shardings=(state, whole))
        self.evaluate = jit(step.evaluate, out_shardings=whole)
        self.log_probs = jit(step.log_probs)
        self.score_reference = jit(lambda params, batch: self.reference and self.reference(params, batch)[0])

    def train_step(self, state: State, fixed: Fixed, microbatches: Sequence[Batch], rate: float) -> tuple[State, Means]:
        """One step. `state` is consumed. Of several updates, the loss is the first's and the rest are averaged."""
        if self.objective.updates > 1:
            microbatches = [each._replace(before=self.log_probs(state.params, fixed, each)) for each in microbatches]
        updates = []
        for _ in range(self.objective.updates):
            state, means = self._update_once(state, fixed, microbatches, rate)
            updates.append(means)
        return state, add_up(updates) | {"loss": updates[0]["loss"]}

    def _update_once(
        self, state: State, fixed: Fixed, microbatches: Sequence[Batch], rate: float
    ) -> tuple[State, Means]:
        gradient, parts = state.gradient, []
        fixed = fixed._replace(loss_scale=state.optimizer.scale) if self._scales else fixed
        for batch in microbatches:
            gradient, part = self.accumulate(gradient, state.params, fixed, batch)
            parts.append(part)
        means = add_up(parts)
        state, figures = self.update(state._replace(gradient=gradient), means["loss"], np.float32(rate))
        state = state._replace(gradient=self.clear(state.gradient))
        return state, means | {name: Mean(value, np.float32(1)) for name, value in figures.items()}

    def shapes(self, needs: Sequence[Shape], count: int) -> Shapes:
        return Shapes(needs, count, self.packer.piece_tokens, self.multiple, self.packer.share_prefixes)

    def worst_shape(self) -> Shape:
        """What microbatches are padded to when every sequence has `data.max_length` tokens and nothing is shared."""
        packer = self.packer
        # The packer keeps an example in one row where it can, and an unforeseen row is padded to a spare shape.
        tokens = self.max_length * self.objective.sequences * math.ceil(self.batch_size / packer.rows)
        need = math.ceil(min(tokens, packer.row_tokens) / packer.cuts)
        return self.shapes([], 1).choose(Shape(need, 0, 0))

    def update_like(self) -> tuple[Any, ...]:
        scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.layout.sharding())
        return self.state_like, Mean(scalar, scalar), scalar  # type: ignore[arg-type]

    def batch_like(self, shape: Shape, examples: int = 0) -> Batch:
        examples = examples or self.batch_size

        def like(shape: tuple[int, ...], dtype: Any, *axes: str) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self.layout.sharding(shape, axes))

        rows = Rows(*(like((self.packer.pieces, size), jnp.int32, "batch") for size in field_sizes(shape)))
        reference = like((examples, self.objective.sequences), jnp.float32) if self.precomputes else None
        each = like((examples,), jnp.float32)
        return Batch(rows, each, reference, dict.fromkeys(self.objective.given, each))


def _weights_like(config: ConfigDict, policy: Scorer, reference: Scorer | None) -> tuple[Params, Params, Params | None]:
    """The shapes, dtypes and shardings of the weights that train, of the frozen ones, and of the reference's own.

    The matrices of a reference or an adapter's base are kept in the dtype that the policy rounds its own to, and norms
    as they are, so that policy and reference start out equal.
    """
    dtype, context = jnp.dtype("float32" if config.param_dtype == "auto" else config.param_dtype), policy.context
    if dtype == jnp.float16:
        raise UserError("model.param_dtype=float16 is too narrow to train in. For 16-bit arithmetic, set model.dtype.")
    master = jnp.dtype("float32") if policy.forms.lora else dtype
    if master == jnp.bfloat16:
        log.warning("With model.param_dtype=bfloat16, gradients are summed in 16 bits and small updates are lost.")
    narrow = min(context.dtype, dtype, key=lambda each: each.itemsize)

    def like(scorer: Scorer, dtype: jnp.dtype, frozen: bool) -> Params:
        every = scorer.forms.like(scorer.model, context.layout, dtype, master)
        return {name: each for name, each in every.items() if (name in scorer.forms.frozen) == frozen}

    rounded = min((reference or policy).context.dtype, master, key=lambda each: each.itemsize)
    return (
        like(policy, master, False),
        like(policy, narrow if policy.forms.lora else master, True),
        like(reference, rounded, False) if reference else None,
    )


def _placed(state: Any, params: Params, whole: Any, offload: bool) -> Any:
    """An optimizer's arrays lie as the weight does whose name and shape they have. The others are small."""

    def place(path: tuple, array: Any) -> jax.ShapeDtypeStruct:
        param = next((params[key.key] for key in path if getattr(key, "key", None) in params), None)
        sharding = param.sharding if param is not None and param.shape == array.shape else whole
        sharding = sharding.with_memory_kind("pinned_host") if offload and array.ndim else sharding
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, state)


def _packer(config: ConfigDict, objective: Objective, policy: Scorer, reference_arch: Architecture | None) -> Packer:
    arch, context, length = policy.model.arch, policy.context, config.data.max_length
    if reference_arch and not arch.rope_length(1):  # which then does not mind the other's lengths
        arch = reference_arch
    if reference_arch and any(reference_arch.rope_length(n) not in (0, arch.rope_length(n)) for n in (1, length)):
        raise UserError("The reference or teacher scales RoPE by a sequence's length, and not as the model does.")
    rows = context.layout.shards("rows") * context.pipeline_rows
    tokens = max(
        config.train.microbatch_tokens // context.pipeline_rows, length * math.ceil(objective.sequences / rows)
    )
    shares = config.data.share_prefixes and not objective.joins_documents
    return Packer(rows, tokens, shares, arch.rope_length, context.layout.shards("length"), context.pipeline_rows)


def add_up(means: Sequence[Means]) -> Means:
    return jax.tree.map(lambda first, *rest: sum(rest, first), *means)
