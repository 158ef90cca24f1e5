"""The one training step, as functions to compile."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..layers.architecture import NO_DROPOUT
from ..layers.attention import attend_in_rows
from ..layers.context import Context
from ..layers.decoder import Decoder
from ..layers.dense import Redirected
from ..layers.forms import Forms
from ..layers.moe import Routing
from ..layers.parameters import Params, bind, specs
from ..sharding import Layout
from .objective import Batch, Mean, Means, Objective, PerTarget, Readout, Scores
from .replicas import Replicas
from .router_losses import router_means

LEAST_LOSS_SCALE = 2.0**-14
_CALM_STEPS = 1000


class Scaled(NamedTuple):
    """An optimizer's state, with the dynamic loss scale that keeps float16 gradients in range (arXiv 1710.03740)."""

    state: Any
    scale: jax.Array
    calm: jax.Array  # steps since it last changed

    def next(self, state: Any, finite: jax.Array) -> "Scaled":
        grows = finite & (self.calm + 1 >= _CALM_STEPS)
        scale = jnp.maximum(self.scale * jnp.where(grows, 2, jnp.where(finite, 1, 0.5)), LEAST_LOSS_SCALE)
        return Scaled(state, scale, jnp.where(finite & ~grows, self.calm + 1, 0))


class State(NamedTuple):
    params: Params
    optimizer: Any
    gradient: Params  # each replica's own (see `Replicas`); zero between steps


class Fixed(NamedTuple):
    """The weights that do not train."""

    frozen: Params
    reference: Params | None = None  # a run that is its own reference keeps here only the start of what trains
    loss_scale: Any = None


class _Forward(NamedTuple):
    """What the models make of a microbatch. Every array begins with the rows' axis."""

    values: PerTarget  # the policy's, as the objective reads them
    reference: jax.Array | None  # the reference's log-probabilities, unless the objective reads that model itself
    routing: Routing | None


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A model's summed log-probability of each sequence in a microbatch."""

    model: Decoder
    context: Context
    sequences: int  # per example
    forms: Forms = dataclasses.field(default_factory=Forms)

    def __call__(self, params: Params, batch: Batch) -> tuple[jax.Array, Routing | None]:
        readout, routing = self.run(params, batch)
        return self.per_sequence(readout.scores()["log_prob"], batch), routing

    def run(self, params: Params, batch: Batch, training: bool = False) -> tuple[Readout, Routing | None]:
        rows, model = batch.rows, bind(self.model, self.forms.assemble(params))
        tag = rows.tag.astype(jnp.uint32) if training else None
        attend = attend_in_rows(rows.position, rows.reach, model.arch, self.context, rows.place)
        hidden, _, routing = model(rows.tokens, rows.position, rows.rope_length, attend, self.context, tag=tag)
        hidden = jnp.take_along_axis(hidden, rows.slot_index[..., None], 1, mode="promise_in_bounds")
        return Readout(model, self.context.layout.constrain(hidden, "batch", None, None), batch, self.context), routing

    def on(self, layout: Layout) -> "Scorer":
        """Returns the same scorer with its arrays placed by `layout`."""
        return dataclasses.replace(self, context=dataclasses.replace(self.context, layout=layout))

    def per_sequence(self, values: jax.Array, batch: Batch) -> jax.Array:
        """Sums [rows, targets] into [examples, sequences]. Padding has the number -1, and is dropped."""
        count = len(batch.present) * self.sequences
        by_row = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=count))
        return by_row(values, batch.rows.target_sequence).sum(0).reshape(-1, self.sequences)


@dataclasses.dataclass(frozen=True)
class Step:
    """A step is `accumulate` for each microbatch, and then `update`.

    Clipping needs the whole gradient before any weight moves, so fusing the two would save no memory. The gradient's
    buffer lives from step to step, which on a CPU spares the page faults of a new one.
    """

    policy: Scorer
    reference: Scorer | None  # None without a reference model in memory
    objective: Objective
    optimizer: optax.GradientTransformation
    clip_norm: float
    router_weights: dict[str, float]  # by the name of the loss
    same_row: np.ndarray  # see `Packer.same_row`
    offloaded: bool = False  # the optimizer's state is in host memory
    loss_scale: float = 0.0  # at the start; 0 for none
    lean: bool = False

    @property
    def replicas(self) -> Replicas:
        return Replicas(self.policy.context.layout)

    def evaluate(self, params: Params, fixed: Fixed, batch: Batch) -> Means:
        return self._means(params, fixed, batch)

    def log_probs(self, params: Params, fixed: Fixed, batch: Batch) -> jax.Array:
        """Returns each target's log-probability, as the objective reads it.

        The model's dropout has the masks of the step's updates, so that the first one's ratios to these are 1.
        """
        fixed, noisy = fixed._replace(reference=None), self.policy.context.dropout != NO_DROPOUT
        return self._forward(params, fixed, batch, noisy=noisy).values["log_prob"]

    def accumulate(self, gradient: Params, params: Params, fixed: Fixed, batch: Batch) -> tuple[Params, Means]:
        """Adds each layer's gradient straight into `gradient`; a sum of two trees would hold the weights once more."""

        def loss(copies: Params) -> tuple[jax.Array, Means]:
            means = self._means(params, fixed, batch, copies)
            extra = (weight * means[name].total for name, weight in self.router_weights.items() if name in means)
            return means["loss"].total + sum(extra), means

        backward: Any
        seed = jnp.float32(1) if fixed.loss_scale is None else fixed.loss_scale
        _, backward, means = jax.vjp(loss, self.replicas.broadcast(params), has_aux=True)
        # In place, JAX's scan is right only if each stacked weight reaches it once and untouched. Fused layers share A.
        if self.policy.forms.lora:
            return optax.tree.add(gradient, backward(seed)[0]), means
        sums = jax.tree.map(jax.new_ref, gradient)
        backward.with_refs(sums)(seed)
        return jax.tree.map(jax.freeze, sums), means

    def init_optimizer(self, params: Params) -> Any:
        state = self.optimizer.init(params)
        return Scaled(state, jnp.float32(self.loss_scale), jnp.int32(0)) if self.loss_scale else state

    def update(self, state: State, loss: Mean, rate: jax.Array) -> tuple[State, dict[str, jax.Array]]:
        """The next state, and figures to log. The gradient is a sum, and is divided by the loss's weight here.

        This is the one place where gradients pass between replicas.

        If the loss or the gradient is not finite, neither is the gradient's norm, and the weights stay as they are.
        """
        scaled = state.optimizer if self.loss_scale else None
        before = scaled.state if scaled else state.optimizer
        scale = 1 / loss.divisor / (scaled.scale if scaled else 1)
        summed = self.replicas.sum(state.gradient)
        gradient = self._unless_held(summed, state.params)
        squares = _squares(gradient)
        norm = jnp.where(jnp.isfinite(loss.total), scale * jnp.sqrt(sum(map(jnp.sum, squares.values()))), jnp.nan)
        figures = {"gradient_norm": norm}
        if not self.lean:
            figures |= {
                f"gradient_norm/{name}": scale * jnp.sqrt(each) for name, each in self._by_layer(squares).items()
            }
        if self.clip_norm:
            scale *= jnp.minimum(1, self.clip_norm / (norm + 1e-6))

        gradient = jax.tree.map(lambda each: (scale * each).astype(each.dtype), gradient)
        if self.offloaded:
            before = jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Device) if x.ndim else x, before)
        direction, after = self.optimizer.update(gradient, before, state.params)
        direction = self._unless_held(direction, state.params)
        params = jax.tree.map(lambda old, change: (old - rate * change).astype(old.dtype), state.params, direction)
        params, after = optax.tree.where(jnp.isfinite(norm), (params, after), (state.params, before))
        if scaled:
            figures["loss_scale"], after = scaled.scale, scaled.next(after, jnp.isfinite(norm))
        # The sum takes the place of its terms, so that it needs no memory of its own.
        return State(params, after, self.replicas.broadcast(summed)), figures

    def _unless_held(self, tree: Params, params: Params) -> Params:
        """Zeros for frozen layers and for pruned weights. Those are the ones that are zero, so they need no mask."""
        forms = self.policy.forms
        tree = tree | {name: jnp.where(params[name] == 0, 0, tree[name]) for name in forms.pruned}
        return tree | {name: jnp.where(held, 0, tree[name]) for name, held in forms.frozen_layers.items()}

    def _by_layer(self, squares: Params) -> Params:
        """ "layer_" has an entry for each layer, and the other modules have one each."""
        arch = self.policy.model.arch
        sums: Params = {}
        for name, each in squares.items():
            module, number, *_ = name.split(".")
            if module == "blocks":
                run = arch.runs[int(number)]
                module, each = "layer_", jnp.pad(each, (run.start, arch.num_layers - run.stop))
            sums[module] = sums.get(module, 0) + each
        return sums

    def _means(self, params: Params, fixed: Fixed, batch: Batch, copies: Params | None = None) -> Means:
        """Returns the objective's sums. It sees all replicas' rows, since an example's sequences may lie in several."""
        values, reference, routing = self._forward(params, fixed, batch, copies, noisy=copies is not None)
        sums = {name: self.policy.per_sequence(each, batch) for name, each in values.items()}
        scores = Scores(
            log_prob=sums.get("log_prob"),
            length=self.policy.per_sequence(jnp.ones(batch.rows.target_token.shape), batch),
            reference=batch.reference if reference is None else self.policy.per_sequence(reference, batch),
            present=batch.present,
            sums=sums,
            given=batch.given or {},
        )
        parts = self.objective.parts(scores).ravel()
        router = router_means(_swap_axes(routing), batch.rows, self.same_row, parts) if routing else {}
        return self.objective.compute(scores) | router

    def _forward(
        self, params: Params, fixed: Fixed, batch: Batch, copies: Params | None = None, *, noisy: bool
    ) -> _Forward:
        """Runs the reference and the policy on each replica's rows.

        Training gives `copies`, which is `params` for each replica, and differentiates with respect to those.
        `noisy` gives the policy its dropout and its stochastic rounding.
        """
        layout, read = self.replicas.inner_layout, self.objective.read
        more = self.objective.sums + (() if self.lean else self.objective.optional_sums)

        def replica(own_copies: Params, per_row: dict[str, Any]) -> _Forward:
            own, theirs = batch._replace(**per_row), None
            if self.reference is not None and fixed.reference is not None:
                theirs = self.reference.on(layout).run(fixed.frozen | fixed.reference, own)[0]
            reference = None if theirs is None or read else theirs.scores()["log_prob"]
            weights = fixed.frozen | params | self._differentiable(params, own_copies)
            ours, routing = self.policy.on(layout).run(weights, own, training=noisy)
            return _Forward(read(ours, theirs) if read else ours.scores(more), reference, _swap_axes(routing))

        return self.replicas.map(replica, copies or {}, {"rows": batch.rows, "before": batch.before})

    def _differentiable(self, params: Params, copies: Params) -> Params:
        """Returns the weights that a replica multiplies by, whose gradient goes to its `copies`.

        The blocks' matrices are read from `params`, because the compiler may really copy a stack that is broadcast.
        """
        if not self.replicas.axes:
            return copies
        return copies | {
            name: Redirected(params[name], copies[name])
            for name, spec in specs(self.policy.model).items()
            if name in copies
            and name.startswith("blocks.")
            and spec.is_matrix
            and name not in self.policy.forms.rounded
        }


def _swap_axes(routing: Any) -> Any:
    """Turns the router's decisions from [layers, rows, ...] to [rows, layers, ...], or back."""
    return jax.tree.map(lambda each: each.swapaxes(0, 1), routing)


def _squares(gradient: Params) -> Params:
    """The sum of each weight's squares; in the blocks, for each layer."""
    return {
        name: jnp.sum(jnp.square(each.astype(jnp.float32)), tuple(range(name.startswith("blocks."), each.ndim)))
        for name, each in gradient.items()
    }
