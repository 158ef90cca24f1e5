"""The Python API. It builds the scripts' configs and runs their code; docs/api.md has examples."""

import contextlib
import functools
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
from ml_collections import ConfigDict

from . import runtime
from .configs.loading import make_config
from .errors import UserError, check_choice, suggest
from .inputs.libraries import InMemory
from .layers.parameters import Params
from .serving.backends import load_backend
from .serving.prompts import encode_chat, encode_prompt
from .serving.request import FIELDS, Backend, Sampling, Update, complete
from .serving.scoring import RewardModel, encode_for_reward, load_reward_model
from .training.feed import Work
from .training.job import prepare
from .training.loop import Loop
from .training.metrics import Line
from .training.objective import Objective
from .weights import conversion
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
        settings = self._sampling(sampling)
        requests = [(self._encode(prompt), settings) for prompt in prompts]
        return [update for _, update in sorted(complete(self.backend, requests), key=lambda each: each[0])]

    def generate(self, prompt: Prompt | Sequence[Prompt], **sampling: Any) -> Any:
        """The text that follows a prompt, or a list of them for a list of prompts."""
        several = not isinstance(prompt, str) and all(isinstance(each, str | list) for each in prompt)
        texts = [each.text for each in self.complete(prompt if several else [prompt], **sampling)]  # type: ignore[arg-type,list-item]
        return texts if several else texts[0]

    def chat(self, question: str, system: str | None = None, **sampling: Any) -> str:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return self.generate([*opening, {"role": "user", "content": question}], **sampling)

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
        (model, tokenizer), templated = self._judge, self.config.data.chat_template
        return model.score([encode_for_reward(tokenizer, prompt, each, templated) for each in completions]).tolist()

    def evaluate(self, tasks: str | Sequence[str], task_dir: str = "", **options: Any) -> dict[str, dict[str, Any]]:
        """lm-evaluation-harness's figures by task. The options are `num_fewshot`, `limit` and `chat_template`."""
        from .serving import evaluation

        loaded = evaluation.load_tasks(tasks.split(",") if isinstance(tasks, str) else list(tasks), str(task_dir))
        return evaluation.evaluate(self._idle_backend(), loaded, self.config, **options)["results"]

    def export(self, folder: str | os.PathLike, to: str = "hf", dtype: str = "auto") -> Path:
        """As convert.py does: `to` is hf, orbax or peft."""
        check_choice("to", to, conversion.KINDS)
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
            return {section if isinstance(value, Mapping) else f"{section}.{key}": value}

        def source(value: Any) -> Any:
            return value.config.model.source if isinstance(value, Model) else value

        def rows(value: Any) -> Any:
            return value if value is None or isinstance(value, str | os.PathLike | InMemory) else InMemory(value)

        if isinstance(objective, Objective):
            objective = _constant(objective)
        is_section = type(data) is dict and all(isinstance(name, str) and name in make_config().data for name in data)
        own = named("model", "source", source(model)) | named("objective", "name", objective)
        own |= {"data": data} if is_section else {"data.train": rows(data)}
        own |= {"data.eval": rows(eval_data), "data.format": format, "data.tokenize": tokenize, "data.edit": edit_batch}
        own |= {"objective.reference": source(reference), "objective.teacher": source(teacher)}
        own["objective.rewards"] = rewards and [{"model": source(x)} if isinstance(x, Model) else x for x in rewards]
        self.config = make_config(config, {key: value for key, value in own.items() if value is not None}, **sections)
        _start(self.config)
        self.job, self.metrics, self._devices = prepare(self.config, devices), list[Line](), devices
        self._cleanup, self._used = contextlib.ExitStack(), False
        self._loop: Loop | None = None

    def fit(self) -> list[Line]:
        """Trains to the last step, frees the devices, and returns the lines of metrics.jsonl."""
        with self:
            self._open().run()
        return self.metrics

    def batches(self) -> Iterator[Work]:
        """The batches that are left, each for `step`. A rollout is made when its batch is asked for."""
        return self._open().works()

    def step(self, batch: Work) -> Line:
        """Trains on the batch and returns its metrics. It evaluates and saves where the config says."""
        return self._open().step(batch)

    def evaluate(self) -> Line:
        """The objective's figures on the held-out data, with the weights as they are now."""
        if "data.eval" not in self.job.feeds:
            raise UserError("There is no held-out data. Give eval_data.")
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
        return load(self.config.run_dir, **options)

    def close(self) -> None:
        """Frees the devices and the run folder. Steps since the last checkpoint are lost; later calls resume."""
        self._loop = None
        self._cleanup.close()
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Loop:
        if self._loop is None:
            if self._used:  # the folder has moved on
                self.job = prepare(self.config, self._devices)
            self._used = True
            with contextlib.ExitStack() as cleanup:
                self._loop = Loop(self.job, cleanup)
                self._cleanup, self.metrics = cleanup.pop_all(), self._loop.metrics.lines
        return self._loop


def _constant(objective: Objective) -> Callable[[ConfigDict], Objective]:
    """A resumed run knows it by the name of its `compute`."""
    return functools.wraps(objective.compute)(lambda config: objective)


def _start(config: ConfigDict) -> None:
    """What the scripts set for their process, as far as this one has not chosen otherwise."""
    if not (log := logging.getLogger("meshlm")).hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(log.level or logging.INFO)
        log.propagate = False
    runtime.start(config.platform)
