"""What an objective is: a pure function from what the model makes of a microbatch's targets to sums."""

import dataclasses
import importlib
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ..configs import base
from ..errors import UserError, check_choice
from ..inputs.examples import Example
from ..inputs.packing import Rows
from ..inputs.records import Record
from ..inputs.tokenizer import Tokenizer
from ..layers.architecture import Architecture
from ..layers.context import Context
from ..layers.decoder import Decoder
from ..layers.head import Head
from ..weights.sources import Source

PerTarget = dict[str, jax.Array]  # each [rows, targets]; the values of padding are dropped, but must be finite


class Batch(NamedTuple):
    """One microbatch."""

    rows: Rows
    present: Any  # float32 [examples of the step]: 1 for those in this microbatch
    reference: Any  # float32 [examples, sequences]: log-probabilities that were computed beforehand, or None
    given: Any = None  # by name, float32 [examples]: see `Objective.prepare`
    before: Any = None  # float32 [rows, targets]: log-probabilities before the step's first update, if it has several


class Readout(NamedTuple):
    """A model that has run on a microbatch."""

    model: Decoder
    hidden: jax.Array  # [rows, slots, hidden]
    batch: Batch
    context: Context

    def head(self, temperature: float = 1.0) -> Head:
        return dataclasses.replace(self.model.output_head(), temperature=temperature)

    def scores(self, more: Collection[str] = (), temperature: float = 1.0) -> PerTarget:
        """See `Head.scores`."""
        rows = self.batch.rows
        return self.head(temperature).scores(self.hidden, rows.target_slot, rows.target_token, self.context, more)

    def at_targets(self, values: jax.Array) -> jax.Array:
        """[rows, slots] -> [rows, targets]"""
        return jnp.take_along_axis(values, self.batch.rows.target_slot, 1, mode="promise_in_bounds")

    @property
    def positions(self) -> jax.Array:
        """Of each target's token in its sequence."""
        return 1 + self.at_targets(jnp.take_along_axis(self.batch.rows.position, self.batch.rows.slot_index, 1))

    def given(self, name: str, sequences: int = 1) -> jax.Array:
        """For each target, its example's value."""
        return self.batch.given[name][self.batch.rows.target_sequence // sequences]


class Scores(NamedTuple):
    """Per sequence of the step's batch, as [examples, sequences]. Examples of other microbatches have zeros."""

    log_prob: Any  # summed over the trained tokens; None where `Objective.read` gives none
    length: jax.Array  # how many tokens are trained
    reference: jax.Array | None  # `log_prob` under the reference model
    present: jax.Array  # [examples]: 1.0 for those in this microbatch
    sums: Mapping[str, jax.Array] = MappingProxyType({})  # over the trained tokens, of all that is read
    given: Mapping[str, jax.Array] = MappingProxyType({})  # each [examples]


class Mean(NamedTuple):
    """A mean, as two sums. They add up over microbatches and devices, and are divided once."""

    total: jax.Array
    weight: Any

    @property
    def divisor(self) -> Any:
        """The weight, however small. A mean of nothing is divided by 1, so that it is 0."""
        return self.weight + (self.weight == 0)


Means = dict[str, Mean]  # "loss" is the one that is minimised; the rest are logged, "perplexity" after exp


def mean_over(present: jax.Array, values: jax.Array) -> Mean:
    return Mean(jnp.sum(present * values), present.sum())


def _equal_parts(scores: Scores) -> jax.Array:
    return jnp.broadcast_to(scores.present[:, None], scores.length.shape) / scores.length.shape[1]


@dataclasses.dataclass(frozen=True)
class Objective:
    compute: Callable[[Scores], Means]
    sequences: int = 1  # per example; 2 reads rows as (chosen, rejected)
    uses_reference: bool = False
    # Each sequence's part in the loss's weight, [examples, sequences]. Further terms of the loss are weighted by it.
    parts: Callable[[Scores], jax.Array] = _equal_parts
    sums: tuple[str, ...] = ()  # what it needs of `Head.scores`, beside log_prob
    optional_sums: tuple[str, ...] = ()  # and for metrics that `log.lean` leaves out
    joins_documents: bool = False  # an example is a full row of text
    shown: tuple[str, ...] = ()  # metrics for the progress bar, beside the loss
    keys: tuple[str, ...] = ()  # those of the config's `objective` section that it uses

    # From the policy, and the reference if there is one, to values that `compute` gets the sums of. None reads
    # log-probabilities.
    read: Callable[[Readout, Readout | None], PerTarget] | None = None
    # On the host, from a whole step's examples to those that are packed, and the values that `given` names: one for
    # each example, or one for all. That is how a term gets a denominator of its own, or an example its advantage.
    prepare: Callable[[list[Example]], tuple[list[Example], Mapping[str, Any]]] = lambda examples: (examples, {})
    given: tuple[str, ...] = ()
    origins: bool = False  # `prepare` needs `Sequence.origin`

    group: int = 0  # above 0, rows are prompts, and the examples are this many of the model's completions of each
    updates: int = 1  # of the weights, in one step
    rewarded: bool = False  # `objective.rewards` judges those completions
    reference_key: str = "reference"  # or "teacher": the key in `objective` that names the second model
    trains_scores: bool = False  # it can go on from a reward model

    # For a new run: a tokenizer that is fitted to the data, then config.json fields that give the model other heads.
    fit_tokenizer: Callable[[Tokenizer], Tokenizer] = lambda tokenizer: tokenizer
    model_fields: Callable[[Source, Tokenizer | None], Mapping[str, Any]] = lambda source, tokenizer: {}
    # Of rows that are not text. The flag is false for those of data.eval.
    encoder: Callable[[Tokenizer, Architecture, bool], Callable[[Record], Example]] | None = None

    @property
    def uses_dropout(self) -> bool:
        """What `model.dropout=auto` means. TRL turns dropout off in DPO, ORPO, reward modelling and GKD."""
        return self.sequences == 1 and self.reference_key != "teacher"


def make_objective(config: ConfigDict) -> Objective:
    """Every file in `objectives/` defines `build(config)`, and its name is the objective's."""
    if callable(config.objective.name):
        if not isinstance(objective := config.objective.name(config), Objective):
            raise UserError(f"objective.name: the function must return an Objective, not {str(objective)[:60]}.")
        return objective
    names = sorted(file.stem for file in (Path(__file__).parent / "objectives").glob("*.py"))
    check_choice("objective.name", config.objective.name, names)
    return importlib.import_module(f".objectives.{config.objective.name}", __package__).build(config)


def warn_of_unused_keys(objective: Objective, config: ConfigDict) -> None:
    given, defaults = config.objective, base.get_config().objective
    changed = [key for key in defaults if key not in ("name", *objective.keys) and given[key] != defaults[key]]
    if changed and not callable(given.name):  # which may read any
        keys = ", ".join(f"objective.{key}" for key in changed)
        logging.getLogger(__name__).warning("objective.name=%s does not use %s here.", given.name, keys)


def choose_loss(config: ConfigDict, *kinds: str) -> str:
    """`objective.loss`, where auto is the first."""
    check_choice("objective.loss", config.objective.loss, ("auto", *kinds))
    return kinds[0] if config.objective.loss == "auto" else config.objective.loss
