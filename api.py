"""The Python API. It builds the scripts' configs and runs their code; docs/api.md has examples."""

import contextlib
import dataclasses
import functools
import gc
import logging
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
from ml_collections import ConfigDict

from . import runtime
from .configs.loading import flatten, make_config
from .errors import UserError, check_choice, suggest
from .inputs.libraries import InMemory
from .layers.parameters import Params
from .serving.backends import load_backend
from .serving.prompts import encode_chat, encode_prompt
from .serving.request import FIELDS, Backend, Sampling, Update, complete
from .serving.scoring import RewardModel, load_reward_model
from .training.feed import Work
from .training.job import Job, deadline_from_now, prepare
from .training.loop import Loop, Stopped
from .training.metrics import Line
from .training.objective import Objective
from .weights import conversion
from .weights.checkpoints import saved_steps
from .weights.sources import open_source
from .weights.tokenizer_files import open_tokenizer

Prompt = str | list[int] | list[dict[str, Any]]  # text as it is, token ids, or messages for the chat template


def load(
    source: str | os.PathLike,
    dtype: str = "auto",
    mesh: Mapping[str, int] | None = None,
    quantize: str = "none",
    **sections: Any,
) -> "Model":
    """A model from a hub id or any folder that `--model` takes. `sections` are more of the config, such as `serve`."""
    own = {"model.source": source, "model.dtype": dtype, "mesh": mesh or {}, "quant.weights": quantize}
    return Model(make_config(own, **sections))


class Model:
    """Its weights go onto the devices at the first use, and leave with `close`. One thread may use it at a time."""

    def __init__(self, config: ConfigDict):
        _start(config)
        self.config = config
        if config.serve.backend == "jax":
            open_source(config.model.source)  # so that a wrong name is an error now

    @functools.cached_property
    def backend(self) -> Backend:
        return load_backend(self.config)

    def complete(self, prompts: Sequence[Prompt], **sampling: Any) -> list[Update]:
        """Each prompt's text, token ids, finish reason and any log-probabilities. They run together."""
        if isinstance(prompts, str | Mapping):
            raise UserError("complete takes a list of prompts.")
        settings = self._sampling(sampling)
        requests = [(self._encode(prompt), settings) for prompt in prompts]
        return [update for _, update in sorted(complete(self.backend, requests), key=lambda each: each[0])]

    def generate(self, prompt: Prompt | Sequence[Prompt], **sampling: Any) -> Any:
        """The text that follows a prompt, or a list of them for a list of prompts."""
        if not isinstance(prompt, str | list | tuple):
            raise UserError(
                f"A prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}."
            )
        several = not isinstance(prompt, str) and all(isinstance(each, str | list) for each in prompt)
        texts = [each.text for each in self.complete(prompt if several else [prompt], **sampling)]  # type: ignore[arg-type,list-item]
        return texts if several else texts[0]

    def chat(self, question: str | list[dict[str, Any]], system: str | None = None, **sampling: Any) -> str:
        """The answer to a question, or to the messages so far."""
        opening = [] if system is None else [{"role": "system", "content": system}]
        messages = question if isinstance(question, list) else [{"role": "user", "content": question}]
        return self.generate([*opening, *messages], **sampling)

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[str]:
        """The text in pieces, as it is written. Leaving the loop ends the request."""
        backend, settings = self.backend, self._sampling(sampling)
        id = backend.add(self._encode(prompt), settings)
        try:
            while backend.busy:
                yield from (update.text for update in backend.step() if update.text)
        finally:
            backend.abort(id)

    def score(self, prompt: str | list[dict[str, Any]], completions: Sequence[str]) -> list[float]:
        """What a reward model makes of each answer."""
        if isinstance(completions, str):
            raise UserError("score takes a list of completions.")
        model, tokenizer = self._judge
        return model.score([model.encode(tokenizer, prompt, each) for each in completions]).tolist()

    def evaluate(self, tasks: str | Sequence[str], task_dir: str = "", **options: Any) -> dict[str, dict[str, Any]]:
        """lm-evaluation-harness's figures by task. The options are `num_fewshot`, `limit` and `chat_template`."""
        from .serving import evaluation

        loaded = evaluation.load_tasks(tasks.split(",") if isinstance(tasks, str) else list(tasks), str(task_dir))
        return evaluation.evaluate(self._idle_backend(), loaded, self.config, **options)["results"]

    def export(self, folder: str | os.PathLike, to: str = "hf", dtype: str = "auto") -> Path:
        """As convert.py does: `to` is hf, orbax or peft."""
        check_choice("to", to, conversion.KINDS)
        if "://" in str(folder):
            raise UserError(f"{folder} must be a local folder. Copy that to a bucket afterwards.")
        config = make_config(self.config, model={"param_dtype": dtype})
        conversion.write(
            config, *conversion.open_for(config, to, dtype), to, output := Path(folder).expanduser(), dtype
        )
        return output

    def close(self) -> None:
        """Frees the weights and the cache. A later call loads them again."""
        for name in ("backend", "_judge"):
            vars(self).pop(name, None)
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _judge(self) -> tuple[RewardModel, Any]:
        source = open_source(self.config.model.source)
        return load_reward_model(self.config, source), open_tokenizer(self.config.tokenizer, source)

    def _idle_backend(self) -> Backend:
        if self.backend.busy:
            raise UserError("A stream of this model is still open. Read it to its end, or call its close().")
        return self.backend

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return encode_chat(self.backend.tokenizer, prompt)
        return encode_prompt(self.backend.tokenizer, prompt)  # type: ignore[arg-type]

    def _sampling(self, fields: Mapping[str, Any]) -> Sampling:
        for name in fields.keys() - set(FIELDS):
            raise UserError(
                f"There is no sampling option {name}.{suggest(name, FIELDS)} There are {', '.join(FIELDS)}."
            )
        return self._idle_backend().defaults.updated(fields)


class Trainer:
    """A job, as train.py runs it: it logs, evaluates and saves in `run_dir`, and resumes from there.

    The named arguments are short for config keys, and `sections` are any others, such as `lora={"rank": 8}`.
    """

    def __init__(
        self,
        config: Any = "",  # what `make_config` takes
        *,
        model: "str | os.PathLike | Model | Mapping[str, Any] | None" = None,
        data: Any = None,  # a source's name, rows in memory, or the section
        eval_data: Any = None,
        objective: str | Objective | Callable[[ConfigDict], Objective] | Mapping[str, Any] | None = None,
        reference: "str | os.PathLike | Model | None" = None,
        teacher: "str | os.PathLike | Model | None" = None,
        rewards: Sequence[Any] | None = None,
        format: Callable[..., Any] | None = None,
        tokenize: Callable[..., Any] | None = None,
        edit_batch: Callable[..., Any] | None = None,
        devices: Sequence[jax.Device] | None = None,
        **sections: Any,
    ):
        def named(section: str, key: str, value: Any) -> dict[str, Any]:
            return {section if isinstance(value, Mapping | ConfigDict) else f"{section}.{key}": value}

        def source(value: Any) -> Any:
            return value.config.model.source if isinstance(value, Model) else value

        def rows(value: Any) -> Any:
            return value if value is None or isinstance(value, str | os.PathLike | InMemory) else InMemory(value)

        if isinstance(objective, Objective):
            objective = _constant(objective)
        is_section = type(data) in (dict, ConfigDict) and set(data.keys()) <= set(make_config().data.keys())
        rewards = [rewards] if callable(rewards) or isinstance(rewards, str | Model) else rewards
        own = named("model", "source", source(model)) | named("objective", "name", objective)
        own |= {"data": data} if is_section else {"data.train": rows(data)}
        own |= {"data.eval": rows(eval_data), "data.format": format, "data.tokenize": tokenize, "data.edit": edit_batch}
        own |= {"objective.reference": source(reference), "objective.teacher": source(teacher)}
        own["objective.rewards"] = rewards and [{"model": source(x)} if isinstance(x, Model) else x for x in rewards]
        own |= _as_loaded(model, {"model.dtype": "model.dtype", "quant.weights": "quant.weights"})
        own |= _as_loaded(
            teacher, {"model.dtype": "objective.teacher_dtype", "quant.weights": "objective.teacher_quant"}
        )
        self.config = make_config(config, {key: value for key, value in own.items() if value is not None}, **sections)
        _start(self.config)
        self.job: Job
        self.metrics: list[Line] = []
        self._loop: Loop | None = None
        self._devices, self._cleanup = devices, contextlib.ExitStack()
        weakref.finalize(self, self._cleanup.close)  # a cell that is run again must find the folder free
        self._prepare()

    def fit(self) -> list[Line]:
        """Trains to the last step, frees the devices, and returns the lines of metrics.jsonl.

        Ctrl-C finishes the step and saves it; a second one does not wait.
        """
        with self:
            deadline = deadline_from_now(self.config)  # a notebook may have waited since the trainer was made
            loop = self._open()
            loop.job = dataclasses.replace(loop.job, deadline=deadline)
            try:
                loop.run()
                interrupted = signal.SIGINT in loop.caught_signals  # during the last step
            except Stopped as stopped:
                if not (interrupted := stopped.signal_number == signal.SIGINT):
                    raise
        if interrupted:
            raise KeyboardInterrupt("The last step is saved. fit() goes on from it.")
        return self.metrics

    def batches(self) -> Iterator[Work]:
        """The batches that are left, each for `step`. A rollout is made when its batch is asked for."""
        while True:
            loop = weakref.ref(self._open())
            yield from self._open().works()
            if self._loop is not None and self._loop is loop():  # else it was closed on the way, and resumes
                return

    def step(self, batch: Work) -> Line:
        """Trains on the batch and returns its metrics. It evaluates and saves where the config says."""
        if self._loop is None or self._loop.speed is None:
            raise UserError("This batch is from before the trainer was closed. Take the next one from batches().")
        return self._loop.step(batch)

    def evaluate(self) -> Line:
        """The objective's figures on the held-out data, with the weights as they are now."""
        if "data.eval" not in self.job.feeds:
            raise UserError("There is no held-out data. Give eval_data, or set data.eval_share.")
        return self._open().evaluate()

    def save(self) -> None:
        self._open().save()

    @property
    def params(self) -> Params:
        """The weights that train. The next step consumes these arrays."""
        return self._open().now.state.params

    def model(self, **options: Any) -> Model:
        """The run's latest weights, for `load`'s options. A run that is open is saved and closed first."""
        if self._loop:
            self.save()
        self.close()
        if not (steps := saved_steps(self.job.folder.path)):
            raise UserError(f"{self.config.run_dir} has no checkpoint. Call fit() first, with checkpoint.last on.")
        return load(f"{self.config.run_dir}@{steps[-1]}", **options)

    def close(self) -> None:
        """Frees the devices and the run folder. Steps since the last checkpoint are lost; later calls resume."""
        loop, self._loop = self._loop, None
        try:
            self._cleanup.close()
        finally:
            if loop:
                del loop.now  # a notebook keeps the last traceback, and with it the loop
                self.job = dataclasses.replace(self.job, rollouts=None)
            gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self) -> None:
        self.job = prepare(make_config(self.config), self._devices)
        self.job.folder.check_data({key: feed.fingerprint() for key, feed in self.job.feeds.items()})
        self._fresh = True

    def _open(self) -> Loop:
        if self._loop is None:
            if not self._fresh or flatten(self.config) != flatten(self.job.config):
                self._prepare()  # the folder has moved on, or the config was changed in place
            self._fresh = False
            try:
                self._loop = Loop(self.job, self._cleanup)
            except BaseException:
                self._cleanup.close()
                raise
            self.metrics = self._loop.metrics.lines
        return self._loop


def _as_loaded(model: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """A loaded model's own settings, under the keys that they have in training."""
    if not isinstance(model, Model):
        return {}
    settings, defaults = flatten(model.config), flatten(make_config())
    return {ours: settings[key] for key, ours in keys.items() if settings[key] != defaults[key]}


def _constant(objective: Objective) -> Callable[[ConfigDict], Objective]:
    """A resumed run knows it by the name of its `compute`."""
    return functools.wraps(objective.compute)(lambda config: objective)


def _start(config: ConfigDict) -> None:
    """What the scripts set for their process, as far as this one has not chosen otherwise."""
    if not (log := logging.getLogger("meshlm")).handlers and not _program_set_up_logging():
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(log.level or logging.INFO)
        log.propagate = False
    runtime.start(config.platform)


def _program_set_up_logging() -> bool:
    """Returns whether the root logger has more than a bare `logging.basicConfig()` gives it.

    That much says nothing of the program: absl makes the call when Orbax is imported, here or by the program itself.
    """
    root = logging.getLogger()

    def is_default(handler: logging.Handler) -> bool:
        return (
            type(handler) is logging.StreamHandler
            and handler.stream in (sys.stderr, sys.__stderr__)
            and handler.level == logging.NOTSET
            and getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
        )

    return bool(root.handlers) and (root.level != logging.WARNING or not all(map(is_default, root.handlers)))
