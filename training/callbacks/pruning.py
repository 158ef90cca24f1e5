"""Gradual magnitude pruning (arXiv 1710.01878). The sparsity is s · (1 − (1 − t)³), as t goes from 0 to 1."""

from collections.abc import Collection

import jax

from ...configs.base import PruneConfig
from ...errors import UserError
from ...layers.parameters import Params
from ...layers.sparse import prune
from ...weights.pruning import prune_settings
from ..callback import Callback
from ..state import TrainState
from ..step_metrics import StepMetrics


class Pruning(Callback):
    def __init__(self, config: PruneConfig, names: Collection[str], abstract_params: Params, is_new_run: bool):
        """`names` are the weights to prune. A resumed run's weights have been pruned up to their step already."""
        self._final_sparsity, pattern = prune_settings(config)
        self._start, self._end, self._every = config.start, config.end or config.start, config.every
        self._is_new_run = is_new_run
        if self._end < self._start:
            raise UserError(f"prune.end={config.end} comes before prune.start={config.start}.")

        def prune_all(params: Params, sparsity: jax.Array) -> Params:
            return params | {name: prune(params[name], sparsity, pattern) for name in names}

        shardings = {name: array.sharding for name, array in abstract_params.items()}
        self._prune = jax.jit(prune_all, donate_argnums=0, out_shardings=shardings)

    def before_training(self, state: TrainState) -> TrainState:
        return self._pruned(state, current_sparsity=0.0) if self._is_new_run else state

    def after_step(self, state: TrainState, metrics: StepMetrics) -> TrainState:
        metrics["sparsity"] = self.sparsity_after(state.step)
        return self._pruned(state, current_sparsity=self.sparsity_after(state.step - 1))

    def sparsity_after(self, step: int) -> float:
        if step >= self._end:
            return self._final_sparsity
        if step < self._start:
            return 0.0
        progress = (step - self._start) // self._every * self._every / (self._end - self._start)
        return self._final_sparsity * (1 - (1 - progress) ** 3)

    def _pruned(self, state: TrainState, current_sparsity: float) -> TrainState:
        sparsity = self.sparsity_after(state.step)
        return state.replace(params=self._prune(state.params, sparsity)) if sparsity > current_sparsity else state
