"""The one training loop."""

import contextlib
import functools
import logging
import math
import re
import time
from collections import deque
from collections.abc import Generator, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from .. import hosts
from ..errors import UserError
from ..layers.parameters import Params
from .display import Display
from .feed import Feed, Work
from .job import Job
from .metrics import Line, Metrics
from .objective import Means
from .program import add_up
from .pruning import Pruner
from .rewards import RewardFailed
from .rollouts import Rollout
from .saving import Saver
from .step import LEAST_LOSS_SCALE
from .watch import Profiler, Speedometer, histograms

log = logging.getLogger(__name__)
_DONE = "This run has already done %d steps. Raise train.steps or train.epochs to go on."
_SAVED = "Step %d is saved; run the same command to go on."


class Stopped(Exception):
    """Ctrl-C or SIGTERM ended the run before its last step, and it is saved."""

    def __init__(self, signal_number: int, step: int):
        super().__init__(f"{hosts.stopped_by(signal_number)} {_SAVED % step}")
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number  # as a shell reports a process that the signal ended


def train(job: Job) -> Metrics:
    """Trains from the folder's latest whole checkpoint, or from the start, to the last step."""
    with contextlib.ExitStack() as cleanup:
        loop = Loop(job, cleanup)
        loop.run()
        return loop.metrics


class Loop:
    """Making one claims the run folder, loads the weights, and evaluates those of a new run."""

    def __init__(self, job: Job, cleanup: contextlib.ExitStack):
        cleanup.callback(job.folder.release)
        self.job, self.config, self.cleanup = job, job.config, cleanup
        self.unread: deque[tuple[int, Means]] = deque()  # steps that have not been checked for being finite
        self.save_due = False
        self.rollout: Rollout | None = None  # of the latest training batch
        self.speed: Speedometer | None = None  # from the first call of `works` on
        self.caught_signals: list[int] = []  # by this host, during `run`
        self.pruner = Pruner(job.config.prune, job.program) if job.program.policy.forms.pruned else None
        self.profiler = Profiler(job.config.log.profile, str(job.folder.path / "tensorboard"))
        fingerprints = {key: feed.fingerprint() for key, feed in job.feeds.items()}
        writes = not (job.config.eval.only and job.folder.has_trained)  # evaluating a run leaves it as it is
        if writes:
            job.folder.claim(job.source, job.tokenizer, fingerprints, job.program.policy.forms)
        self.saver = Saver(job, cleanup)
        self.now = self.saver.begin()
        # This is before the folder's latest checkpoint where that one was damaged.
        self.resumed_step = self.now.step if job.folder.step else 0
        self.metrics = cleanup.enter_context(
            contextlib.closing(Metrics(job.folder.path if writes else None, self.resumed_step, job.config))
        )
        cleanup.callback(self._flush)
        self.display = Display(self.config.log, self.now.step, job.steps, job.program.objective.shown)
        cleanup.callback(self.display.close)
        cleanup.callback(self.profiler.close)
        self._reading = cleanup.enter_context(contextlib.ExitStack())
        if not job.folder.step:
            self._prune(first=True)
        if not job.folder.step and not self.config.eval.only:
            self.evaluate()

    def run(self) -> None:
        """Trains to the last step. After Ctrl-C or SIGTERM to any host, it saves the step and raises `Stopped`."""
        now, start = self.now, self.now.step
        if self.config.eval.only:
            self.evaluate()
            return
        self.caught_signals = self.cleanup.enter_context(hosts.deferred_signals())
        for work in self.works():
            means, rate, last = self._update(work)
            signal_number = None if last else hosts.agreed_signal(self.caught_signals)
            stops = signal_number is not None or (self._out_of_time() and not last)
            self._after_step(means, rate, last, must_save=stops, hurried=signal_number is not None)
            if stops:
                self.saver.wait()
                if signal_number is not None:
                    hosts.leave_broken_pipes()
                    raise Stopped(signal_number, now.step)
                log.info("Stopped by train.time_limit. %s", _SAVED % now.step)
                return
        if now.step == start:
            log.info(_DONE, start)
        self.saver.wait()  # while signals are still deferred

    def works(self) -> Iterator[Work]:
        """Those of the steps that are left."""
        if self.config.eval.only:
            raise UserError("With eval.only there is nothing to train on.")
        self.speed = Speedometer(self.job.program, self.config.log.lean)
        self._reading.close()  # an earlier call's
        return self.speed.timed(self._reading.enter_context(contextlib.closing(self._works())))

    def step(self, work: Work) -> Line:
        """For a caller's own loop: a step, and what is due after it. It waits for the step's figures."""
        return self._after_step(*self._update(work), must_save=False, must_log=True)

    def save(self) -> None:
        """Writes a checkpoint of the current step, unless it has one, and waits for it."""
        with self._untimed():
            if self.now.step not in (self.saver.latest, self.resumed_step):
                if not _all_finite(self.now.state.params):
                    raise _diverged(f"Step {self.now.step} leaves weights that are not finite")
                self._count_skipped(leave=0)
                self._flush()
                self.saver.save(self.now, {})
            self.saver.wait()

    def _untimed(self) -> contextlib.AbstractContextManager[None]:
        """Keeps what a caller does between two steps out of the next step's speed."""
        return self.speed.paused() if self.speed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _saving_on(self, kind: type[UserError], start: int) -> Iterator[None]:
        """A stream's bad row or a reward's failure shows only when it is reached, which must not cost earlier steps."""
        try:
            yield
        except kind as error:
            if self.now.step == start or not _all_finite(self.now.state.params):
                raise
            self.save()
            advice = _advice_after(error, self.now.step, run_dir=str(self.job.folder.path))
            raise UserError(f"{error}\nStep {self.now.step} is saved. {advice}") from error

    def _works(self) -> Generator[Work, None, None]:
        feed, now = self.job.feeds["data.train"], self.now
        with (
            self._saving_on(UserError, now.step),
            contextlib.closing(feed.steps(now.step, self.job.steps, now.position)) as steps,
        ):
            for work in steps:
                work, self.rollout = self._completed(feed, work, (0, now.step))
                yield work

    def _completed(self, feed: Feed, work: Work, number: tuple[int, int]) -> tuple[Work, Rollout | None]:
        """Returns the batch and its rollout. Where the objective needs completions, the latest weights write them."""
        if self.job.rollouts is None:
            return work, None
        params = self.now.fixed.frozen | self.now.state.params
        rollout = self.job.rollouts([prompt for (prompt,) in work.prompts], params, number)
        return feed.pack(work, rollout.examples, number[1]), rollout

    def _update(self, work: Work) -> tuple[Means, float, bool]:
        """The step's figures, its learning rate, and whether it is the last."""
        now, rate = self.now, self.job.schedule(self.now.step)
        self.profiler.before(now.step + 1, now.state)
        now.state, means = self.job.program.train_step(now.state, now.fixed, work.microbatches, rate)
        now.step, now.position = now.step + 1, work.position
        self._prune()
        self.unread.append((now.step, means))
        self._count_skipped(leave=1)  # the devices have this step to work on meanwhile
        return means | (self.rollout.means if self.rollout else {}), rate, now.step == self.job.steps or work.last

    def _after_step(
        self, means: Means, rate: float, last: bool, must_save: bool, hurried: bool = False, must_log: bool = False
    ) -> Line:
        """Logs, evaluates and saves, as each is due. Otherwise the host does not wait for the devices."""
        config, now = self.config, self.now
        assert self.speed is not None
        must_save = must_save or (last and config.checkpoint.last)
        evaluates = last or _due(now.step, config.eval.every)
        watches = bool(self.job.watched) and (last or _due(now.step, config.log.histogram_every))
        self.save_due = self.save_due or _due(now.step, config.checkpoint.every)
        if not (evaluates or watches or must_save or self.save_due or must_log or _due(now.step, config.log.every)):
            return {}
        self._count_skipped(leave=0)
        # Weights that have just failed may be ruined, and their checkpoint would push out a good one.
        saves = must_save or (self.save_due and not now.counters.skipped_in_a_row)
        line = {"step": now.step, **_divide(means), "skipped_steps": now.counters.skipped_steps, "learning_rate": rate}
        line |= {"sparsity": self.pruner.share(now.step)} if self.pruner else {}
        self._report(line := line | self.speed.read())
        if self.rollout:
            self.metrics.write_completions(now.step, self.rollout.samples[: config.log.completions])
        if "eval_" not in config.checkpoint.best:
            self.saver.score(line)  # a wrong name is an error now, and not at the first save
        if (evaluates or saves) and not _all_finite(now.state.params):
            raise _diverged(f"Step {now.step} leaves weights that are not finite")
        if watches:
            watched = {name: now.state.params[name] for name in self.job.watched}
            self.metrics.write_histograms(now.step, histograms(watched, self.job.program.layout))
        if evaluates or (saves and not hurried and "eval_" in config.checkpoint.best):
            with self._saving_on(RewardFailed, self.resumed_step):
                line = line | self.evaluate()
        self.speed.restart()
        if saves:
            self._flush()
            self.saver.save(now, {} if hurried else line)
            self.save_due = False
        return line

    def _out_of_time(self) -> bool:
        return self.job.deadline is not None and any(hosts.gather(time.monotonic() >= self.job.deadline))

    def _prune(self, first: bool = False) -> None:
        if self.pruner:
            params = self.pruner.after(self.now.step, self.now.state.params, first)
            self.now.state = self.now.state._replace(params=params)

    def _count_skipped(self, leave: int) -> None:
        """The step itself has left the state as it was. All hosts see the same norm, so they count alike."""
        counters = self.now.counters
        while len(self.unread) > leave:
            step, means = self.unread.popleft()
            if math.isfinite(float(means["gradient_norm"].total)):
                counters.skipped_in_a_row = 0
                continue
            counters.skipped_steps += 1
            figures = _divide(means)
            if math.isfinite(figures["loss"]) and figures.get("loss_scale", 0) > LEAST_LOSS_SCALE:
                continue  # this is how the scale finds its size
            counters.skipped_in_a_row += 1
            what = f"Step {step} has loss {figures['loss']} and gradient norm {figures['gradient_norm']}"
            if counters.skipped_in_a_row >= self.config.train.max_skipped:
                raise _diverged(f"{what}. That makes {counters.skipped_in_a_row} in a row (train.max_skipped)")
            log.warning("%s, and is skipped.", what)

    def evaluate(self) -> Line:
        """Logs and returns the held-out figures. The next training line is as it would be without this."""
        with self._untimed():
            return self._evaluate(feed) if (feed := self.job.feeds.get("data.eval")) else {}

    def _evaluate(self, feed: Feed) -> Line:
        evaluate = functools.partial(self.job.program.evaluate, self.now.state.params, self.now.fixed)
        parts, rollouts = [], []
        for number, work in enumerate(feed.steps()):  # with the same draws each time, so that evaluations compare
            work, rollout = self._completed(feed, work, (1, number))
            parts += [jax.device_get(evaluate(each)) for each in work.microbatches]
            rollouts += [rollout.means] if rollout else []
        means = add_up(parts) | (add_up(rollouts) if rollouts else {})
        means.pop("rollout_seconds", None)
        figures = {f"eval_{name}": value for name, value in _divide(means).items()}
        if not math.isfinite(figures["eval_loss"]):
            raise _diverged(f"After step {self.now.step} the held-out loss is {figures['eval_loss']}")
        self._report({"eval_step": self.now.step} | figures)
        if "eval_" in self.config.checkpoint.best:
            self.saver.score(figures)
        return figures

    def _flush(self) -> None:
        self.job.folder.check_claim()  # else the files are another job's by now
        self.metrics.flush()

    def _report(self, line: Line) -> None:
        self.job.folder.check_claim()
        self.saver.check()
        self.metrics.write(line)
        if self.caught_signals:
            hosts.leave_broken_pipes()
        self.display.show(line)


@jax.jit
def _all_finite(params: Params) -> jax.Array:
    return jnp.stack([jnp.isfinite(each).all() for each in params.values()]).all()


def _advice_after(error: UserError, step: int, run_dir: str) -> str:
    """Returns how to go on from the saved step, after a reward has failed or a stream has reached a bad row."""
    resume = f"then run the same command to continue from step {step}."
    if isinstance(error, RewardFailed):
        return f"Fix the reward, {resume}"
    # A position in a stream is a byte offset, so a resume refuses a file whose size or sampled stretches differ.
    otherwise = f"If that is refused as other data, start from the saved weights: --model={run_dir} and a new run_dir."
    if place := re.match(r"(?P<file>.+?), (?P<row>(line|row) \d+)", str(error)):
        keep_size = "Keep the file's size in bytes, for example by padding the row with spaces."
        return f"Fix {place['row']} of {place['file']}, {resume} {keep_size} {otherwise}"
    return f"Fix the cause, {resume} {otherwise}"


def _diverged(what: str) -> UserError:
    return UserError(
        f"{what}, so the run stops unsaved."
        " Use a wider model.dtype, or a lower optimizer.learning_rate with a new run_dir."
    )


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _divide(means: Means) -> Line:
    """The loss comes first. Of a mean that is an array, the extremes are logged, or if its name ends in _, each."""
    figures = {"loss": math.nan}
    for name, mean in jax.device_get(means).items():
        value = np.asarray(mean.total, np.float64) / float(mean.divisor)
        if name.endswith("_"):
            figures |= {f"{name}{index}": float(each) for index, each in enumerate(value)}
        elif value.ndim:
            figures |= {f"{name}_min": float(value.min()), f"{name}_max": float(value.max())}
        else:
            figures[name] = math.exp(min(float(value), 700)) if name == "perplexity" else float(value)
    return figures
