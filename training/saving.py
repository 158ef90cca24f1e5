"""A run's state on its way to and from its checkpoints."""

import contextlib
import dataclasses
import functools
import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import UserError, suggest
from ..layers.lora import Lora, rows_name
from ..layers.parameters import Params, initialize
from ..weights.checkpoints import Checkpoints, read_record
from .job import Job
from .metrics import Line
from .reference import load_fixed, save_reference
from .step import Fixed, State

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Counters:
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on."""

    step: int
    state: State
    fixed: Fixed
    counters: Counters = dataclasses.field(default_factory=Counters)
    position: Any = None  # in a stream of data


class Saver:
    def __init__(self, job: Job, cleanup: contextlib.ExitStack):
        self._job, self._config, self._cleanup = job, job.config.checkpoint, cleanup
        self._reference_begun = job.folder.step > 0
        self._reference: Checkpoints | None = None
        self.latest: int | None = None  # the last step that this process saved
        self._holds_frozen = job.program.policy.forms.lora is None  # an adapter's checkpoints name their base instead

    @functools.cached_property
    def _checkpoints(self) -> Checkpoints:
        return self._cleanup.enter_context(contextlib.closing(Checkpoints(self._job.folder.path, self._config.keep)))

    def begin(self) -> Progress:
        """From the latest whole checkpoint, or else from the source."""
        job, program = self._job, self._job.program
        like, forms, seed = program.state_like, program.policy.forms, job.config.seed
        fixed = load_fixed(job, with_frozen=not (job.folder.step and self._holds_frozen))
        if job.folder.step:
            return self._resume(fixed)
        params = self._new_adapter(forms.lora, fixed.frozen) if forms.lora and not job.source.adapter else {}
        load = job.source.load_apart if forms.lora else job.source.load
        params |= load({name: each for name, each in like.params.items() if name not in params}, seed)
        if self._will_save():  # the reference is written during the first steps, so that no save waits for it
            self._begin_reference(fixed)
        return Progress(job.config.train.start_step, self._state(params), fixed)

    def save(self, progress: Progress, figures: Line) -> None:
        """`figures` are the step's metrics, among them that of `checkpoint.best`; empty if there was no time."""
        self._begin_reference(progress.fixed)
        if self._reference:
            self._reference.wait()  # a checkpoint cannot be resumed without it
        record: dict[str, Any] = {
            "counters": dataclasses.asdict(progress.counters),
            "position": progress.position,
        }
        record["ranked"] = bool(self._config.best)
        if figures and (score := self.score(figures)) is not None:
            record["score"] = score
        items = {"params": progress.state.params | (progress.fixed.frozen if self._holds_frozen else {})}
        if self._config.optimizer:
            items["optimizer"] = progress.state.optimizer
        else:
            record["without"] = ["optimizer"]
        self._checkpoints.save(progress.step, record, **items)
        self.latest = progress.step

    def score(self, figures: Line) -> float | None:
        """Lower is better."""
        if not (name := self._config.best.removeprefix("-")):
            return None
        if name not in figures:
            known = [each for each in figures if "/" not in each]
            raise UserError(f"checkpoint.best: there is no {name}.{suggest(name, known)} There are {', '.join(known)}.")
        score = -figures[name] if self._config.best.startswith("-") else figures[name]
        return score if math.isfinite(score) else None

    def check(self) -> None:
        if self._reference:
            self._reference.check()
        if self.latest is not None:
            self._checkpoints.check()

    def wait(self) -> None:
        if self.latest is not None:
            self._checkpoints.wait()

    def _new_adapter(self, lora: Lora, frozen: Params) -> Params:
        """Returns factors and rows that change nothing yet. The rows are the base's as it is held, perhaps rounded."""
        program = self._job.program
        like = program.state_like.params
        factors = {name: like[name] for pair in lora.factors.values() for name in pair}
        params = initialize(program.policy.forms.specs(program.policy.model), factors, self._job.config.seed)
        for weight, ids in lora.tokens:
            rows = like[rows_name(weight)]
            look_up = jax.jit(lambda table, ids: table[ids].astype(jnp.float32), out_shardings=rows.sharding)
            params[rows_name(weight)] = look_up(frozen[weight], np.array(ids))
        return params

    def _will_save(self) -> bool:
        every, steps = self._config.every, self._job.steps or math.inf
        return not self._job.config.eval.only and (self._config.last or 0 < every <= steps)

    def _begin_reference(self, fixed: Fixed) -> None:
        if not self._reference_begun:
            self._reference = save_reference(self._job, fixed.reference, self._cleanup)
            self._reference_begun = True

    def _resume(self, fixed: Fixed) -> Progress:
        program, folder = self._job.program, self._job.folder.path
        frozen = program.frozen_like if self._holds_frozen else {}
        like, trains = program.state_like, not self._job.config.eval.only
        if trains:
            step, saved = self._checkpoints.restore_latest(params=like.params | frozen, optimizer=like.optimizer)
        else:  # without the folder's claim, nothing may be set aside
            step = self._job.folder.step
            saved = self._checkpoints.restore(step, params=like.params | frozen)
        log.info("Resuming from step %d of %s.", step, folder)
        if trains and "optimizer" not in saved:
            log.warning(
                "That checkpoint has no optimizer state (checkpoint.optimizer), so the optimizer starts afresh."
            )
        fixed = fixed._replace(frozen=fixed.frozen | {name: saved["params"].pop(name) for name in frozen})
        record = read_record(folder, step)
        counters, position = Counters(**record.get("counters", {})), record.get("position")
        return Progress(step, self._state(**saved), fixed, counters, position)

    def _state(self, params: Params, optimizer: Any = None) -> State:
        program = self._job.program
        if self._job.config.eval.only:
            return State(params, None, {})
        return State(params, program.init_optimizer(params) if optimizer is None else optimizer, program.zeros())
