"""A rollout's rewards: the weighted sum of what functions and reward models make of each completion."""

import dataclasses
import functools
import inspect
import math
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from ... import hosts
from ...errors import UserError, check_choice, suggest
from ...inputs.examples import Origin
from ...layers.parameters import abstract
from ...serving.engine.config import EngineConfig
from ...serving.scoring import RewardModel
from ...sharding import Layout, bytes_per_device
from ...weights.sources import ModelSource, open_source
from ...weights.tokenizer_files import own_tokenizer
from ..data_loader import DataError
from . import reward_functions

_FIELDS = ("function", "model", "weight", "name", "arguments")


class RewardFailed(DataError):
    pass


class Completion(NamedTuple):
    origin: Origin
    ids: list[int]
    text: str
    truncated: bool
    prefix: str = ""  # the beginning of the answer that the prompt ends with: an open <think>


@dataclasses.dataclass(frozen=True)
class _Entry:
    key: str
    name: str
    weight: float
    function: Callable[..., Any] | None
    model: str


class Rewards:
    def __init__(
        self,
        rewards: Sequence[Any],
        config: EngineConfig,
        layout: Layout,
        sources: Mapping[str, ModelSource] | None = None,
        pipeline_rows: int = 0,
    ):
        """`sources` are the reward models by key, as the run has pinned them. By default the config's are opened."""
        self._entries = _entries(rewards)
        self._models = {
            key: _scorer(config, key, sources[key] if sources else open_source(name, key), layout, pipeline_rows)
            for key, name in reward_model_names(rewards).items()
        }

    def __call__(self, completions: Sequence[Completion], own: list[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns the totals, and each reward by name, with NaN where it does not apply.

        As in TRL, a total is the sum of the rewards that apply, and NaN if none does.

        This host calls the functions on the completions `own`, so that hosts agree even if a function draws lots.
        """
        mine = [completions[at] for at in own]
        found: dict[str, Any]
        try:
            values = {each.name: _call(each, mine) for each in self._entries if each.function and mine}
            found = {"places": own, "values": values}
        except RewardFailed as error:
            found = {"error": str(error)}
        parts = {each.name: np.full(len(completions), np.nan) for each in self._entries}
        for host in hosts.gather(found):
            if "error" in host:
                raise RewardFailed(host["error"])
            for name, each in host["values"].items():
                parts[name][host["places"]] = np.array(each, float)
        for entry in (each for each in self._entries if each.model):
            parts[entry.name][:] = _checked(entry, self._models[entry.key](completions), completions)
        # A reward without weight is only logged, so it must not make a total of 0 where the others give none.
        terms = [each.weight * parts[each.name] for each in self._entries if each.weight]
        weighted = np.reshape(terms, (len(terms), len(completions)))
        return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0)), parts


def reward_model_names(rewards: Sequence[Any]) -> dict[str, str]:
    """Returns the source of each reward model, by keys such as `objective.rewards[0]`."""
    return {each.key: each.model for each in _entries(rewards) if each.model}


def open_reward_models(rewards: Sequence[Any]) -> list[ModelSource]:
    return [open_source(name, key) for key, name in reward_model_names(rewards).items()]


def reward_columns(rewards: Sequence[Any]) -> tuple[str, ...]:
    """Returns the names that the reward functions ask for, among which are the columns that they read."""
    functions = [each.function for each in _entries(rewards) if each.function]
    return tuple(name for function in functions for name in inspect.signature(function).parameters)


def reward_model_bytes(rewards: Sequence[Any], layout: Layout, dtype: DTypeLike) -> dict[str, int]:
    """Per device, as if none were quantized."""
    sources = open_reward_models(rewards)
    weights = [abstract(each.specs, layout, dtype) for each in sources]
    return {"reward models": bytes_per_device(weights)} if sources else {}


def _entries(rewards: Sequence[Any]) -> list[_Entry]:
    entries: list[_Entry] = []
    for index, given in enumerate(rewards):
        key, fields = f"objective.rewards[{index}]", given if isinstance(given, Mapping) else {"function": given}
        if unknown := [name for name in fields if name not in _FIELDS]:
            raise UserError(
                f"{key} has the field {unknown[0]!r}.{suggest(unknown[0], _FIELDS)} There are {', '.join(_FIELDS)}."
            )
        function, model, weight = fields.get("function"), fields.get("model", ""), fields.get("weight", 1.0)
        if (function is None) == (not model) or not isinstance(model, str) or (model and "arguments" in fields):
            raise UserError(f"{key} needs either a function, with any arguments, or the source of a model.")
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise UserError(f"{key}: the weight must be a number, not {weight!r}.")
        arguments = dict(fields.get("arguments", {}))
        if not model and not callable(function):
            function, arguments = _shipped(key, str(function), arguments)
        own_name = getattr(getattr(function, "func", function), "__name__", "function").strip("<_>")
        name = str(fields.get("name") or ("model" if model else own_name))
        if function is not None:
            try:
                inspect.signature(function).bind_partial(**arguments)
            except TypeError as error:
                raise UserError(f"{key}: the arguments do not suit {name}: {error}.") from None
            function = functools.partial(function, **arguments)
        taken = name == "std" or any(each.name == name for each in entries)
        entries.append(_Entry(key, f"{name}_{index}" if taken else name, weight, function, model))
    return entries


def _shipped(key: str, name: str, arguments: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function, and all of its options, so that no column of the same name can stand in for one."""
    check_choice(key, name, reward_functions.__all__)
    function = getattr(reward_functions, name)
    parameters = inspect.signature(function).parameters.values()
    options = {each.name: each.default for each in parameters if each.default is not each.empty}
    for option, value in arguments.items():
        check_choice(f"An argument of {name} in {key}", option, options)
        if type(value) is not type(options[option]):
            raise UserError(f"{key}: {option} is {value!r}; it must be of the same kind as {options[option]!r}.")
    try:
        re.compile(arguments.get("pattern", ""))
    except re.error as error:
        raise UserError(f"{key}: the pattern is no regular expression ({error}).") from None
    return function, options | arguments


def _call(entry: _Entry, completions: Sequence[Completion]) -> list[float | None]:
    """A function gets lists with an item for each completion, as TRL's do: those that it names, or with ** all."""
    assert isinstance(entry.function, functools.partial)
    names = dict.fromkeys(name for each in completions for name in each.origin.columns)
    lists = {name: [each.origin.columns.get(name) for each in completions] for name in names} | {
        "prompts": [each.origin.prompt for each in completions],
        "completions": [each.text for each in completions],
        "completion_ids": [each.ids for each in completions],
        "completion_prefixes": [each.prefix for each in completions],
    }
    wanted = inspect.signature(entry.function).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in wanted.values())
    passed = {
        name: each
        for name, each in lists.items()
        if (takes_all or name in wanted) and name not in entry.function.keywords
    }
    try:
        values = entry.function(**passed)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = (
            f"It can be given {', '.join(lists)}"
            if frame.filename == __file__
            else f"See {frame.filename}, line {frame.lineno}"
        )
        cause = (
            str(error)
            if isinstance(error, UserError)
            else f"{type(error).__name__}: {str(error).rstrip('.')}. {place}."
        )
        raise RewardFailed(f"The reward {entry.name} ({entry.key}) failed. {cause}") from error
    return _checked(entry, values, completions)


def _checked(entry: _Entry, values: Any, completions: Sequence[Completion]) -> list[float | None]:
    who = f"The reward {entry.name} ({entry.key})"
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        raise RewardFailed(f"{who} must return a list of {len(completions)} numbers, and not {str(values)[:60]!r}.")
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not (hasattr(value, "__float__") and np.ndim(value) == 0 and math.isfinite(value)):
            raise RewardFailed(
                f"{who} returned {value!r} for {completion.origin.where}, completed as {completion.text[:80]!r}."
                " Return a finite number, or None where the reward does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _scorer(
    config: EngineConfig, key: str, source: ModelSource, layout: Layout, pipeline_rows: int
) -> Callable[[Sequence[Completion]], np.ndarray]:
    model = RewardModel(config, source, layout, key, pipeline_rows)
    if (tokenizer := own_tokenizer(source)) is None:
        raise UserError(f"{key}: {source.name} has no tokenizer.")

    def encode(completion: Completion) -> list[int]:
        prompt = completion.origin.prompt
        prefix = "" if isinstance(prompt, str) else completion.prefix  # text holds its own, and messages do not
        return model.encode(tokenizer, prompt, prefix + completion.text)

    def score(completions: Sequence[Completion]) -> np.ndarray:
        sequences = [encode(each) for each in completions]
        if (longest := max(map(len, sequences))) > model.max_length:
            raise RewardFailed(
                f"{key}: a prompt and its completion are {longest} of {source.name}'s tokens, and it takes"
                f" {model.max_length}."
            )
        return model.score(sequences)

    return score
