"""Builds a config from a recipe and overrides, and checks its values."""

import ast
import functools
import json
import logging
import math
import os
import re
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..errors import UserError, check_choice, public_url, suggest, without_secrets
from . import base
from .presets import PRESETS

FOLDER = Path(__file__).parent
DTYPES = ("auto", "float32", "bfloat16", "float16")
FORMATS = ("none", "int8", "int6", "int4", "nf4", "fp8")
PATTERNS = ("data.ignore_columns", "lora.targets", "lora.train", "quant.skip", "prune.targets", "optimizer.decayed")
# Keys whose value is a dictionary with names of the user's choosing. On the command line, the first four take literals.
_MAPPINGS_OF_VALUES = (
    "data.chat_template_kwargs",
    "model.fields",
    "model.tiles",
    "optimizer.arguments",
)
MAPPINGS = ("data.columns", "mesh.rules", "serve.adapters", *_MAPPINGS_OF_VALUES)
# Keys that may hold a Python object, which the last three must if they are set.
OBJECTS = (
    "optimizer.schedule",
    "objective.name",
    "data.train",
    "data.eval",
    "data.format",
    "data.tokenize",
    "data.edit",
)
# Keys that select from a table of code (objectives, kernels, optimizers) are checked against that table.
CHOICES = {
    "model.dtype": DTYPES,
    "model.param_dtype": DTYPES,
    "model.dropout": ("auto", "on", "off"),
    "serve.cache_dtype": DTYPES,
    "objective.teacher_dtype": DTYPES,
    "objective.teacher_quant": FORMATS,
    "serve.backend": ("jax", "torch"),
    "quant.weights": FORMATS,
    "quant.train_for": FORMATS,
    "quant.kv_cache": ("none", "int8", "fp8"),
    "optimizer.momentum_dtype": DTYPES[:3],
    "log.display": ("auto", "bar", "json", "text", "none"),
    "data.train_on": ("assistant", "all"),
}
POSITIVE = (
    "model.head_chunk", "data.max_length", "train.epochs", "train.batch_size", "train.shapes",
    "log.every", "serve.page_size", "serve.cache_fraction", "serve.max_queue",
    "serve.max_body_bytes", "train.max_skipped", "lora.alpha", "quant.block", "prune.every", "train.loss_scale",
    "log.histogram_every", "objective.temperature", "objective.updates",
    "video.codes", "video.size", "video.patch", "video.fps", "video.frames",
)  # fmt: skip
BELOW = {
    "objective.label_smoothing": 1,
    "objective.clip_low": 1,
    "optimizer.b1": 1,
    "optimizer.b2": 1,
    "lora.dropout": 1,
    "prune.sparsity": 1,
    "seed": 2**32,
    "serve.cache_fraction": 1,
}


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in (config.to_dict() if isinstance(config, ConfigDict) else config).items():
        if isinstance(value, Mapping | ConfigDict) and prefix + name not in MAPPINGS:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def make_config(start: Any = "", changes: Mapping[str, Any] | None = None, **sections: Any) -> ConfigDict:
    """A new, checked config. `start` is a recipe's name or file, a JSON file or text, a dict or a config.

    `changes` and then `sections` are merged in. Dicts may be nested, or have dotted keys.
    """
    if isinstance(start, str) and start.lstrip().startswith("{"):
        start = _read_json(start, "The config")
    given = isinstance(start, Mapping | ConfigDict)
    overrides = (flatten(start) if given else {}) | flatten(changes or {}) | flatten(sections)
    return load_config("" if given else os.fspath(start), overrides)


def save_config(config: ConfigDict, file: str | os.PathLike) -> None:
    """Writes the config as JSON, which `make_config` and `--config` read. URLs lose their secrets."""
    validate(config)
    for key, value in flatten(config).items():
        try:
            text = json.dumps(value)
        except TypeError:
            raise UserError(f"{key} holds a function or rows, which JSON cannot. Write a recipe instead.") from None
        if without_secrets(text) != text:
            logging.getLogger(__name__).warning("%s is saved without its URL's query and password.", key)
    Path(file).expanduser().write_text(json.dumps(plain(config), indent=2) + "\n")


def load_config(recipe: str = "", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config of `recipe` (a file, or a shipped recipe's name) with `overrides`, whose values may be text."""
    is_json = recipe.lower().endswith(".json")
    config = _run_recipe(recipe) if recipe and not is_json else base.get_config()
    defaults = flatten(base.get_config())
    for key, value in [*(_saved(recipe) if is_json else {}).items(), *(overrides or {}).items()]:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy's numbers
        value = list(value) if isinstance(value, list) else value  # the caller's stays the caller's
        parent, _, name = key.rpartition(".")
        if parent in MAPPINGS:
            key, value = parent, {**flatten(config)[parent], name: _entry(parent, value)}
        _check_known(key, defaults)
        section, _, name = key.rpartition(".")
        holder = config[section] if section else config
        value = _parse(key, value, defaults[key]) if isinstance(value, str) else value
        _check_kind(
            key, ",".join(value) if key in PATTERNS and isinstance(value, list | tuple) else value, defaults[key]
        )
        holder[name] = value
    for section, name in (key.split(".") for key in PATTERNS):
        if isinstance(config[section][name], list | tuple):
            config[section][name] = ",".join(config[section][name])
    validate(config)
    return config


def validate(config: ConfigDict) -> None:
    if config.model.preset:
        check_choice("model.preset", config.model.preset, PRESETS)
    defaults = flatten(base.get_config())
    for key, value in flatten(config).items():
        _check_known(key, defaults)
        _check_kind(key, value, defaults[key])
        if key in CHOICES:
            check_choice(key, value, CHOICES[key])
        if isinstance(value, int | float) and not key.startswith("mesh."):
            if not math.isfinite(value) or value < 0 or (value == 0 and key in POSITIVE):
                raise UserError(f"{key} is {value}; it must be {'above 0' if key in POSITIVE else '0 or more'}.")
            if value >= BELOW.get(key, math.inf):
                raise UserError(f"{key} is {value}; it must be below {BELOW[key]}.")


def plain(value: Any) -> Any:
    """Returns a config or a value as it may be stored and shown: as JSON, with functions by name, and no secrets."""
    if isinstance(value, ConfigDict | Mapping):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, functools.partial):
        simple = str | int | float | None
        given = [
            plain(each) if isinstance(each, simple) else type(each).__name__
            for each in (*value.args, *value.keywords.values())
        ]
        return f"{plain(value.func)} with {given}"
    if callable(value):
        return f"function {getattr(value, '__qualname__', type(value).__name__)}"
    if isinstance(value, int | float | None):
        return value
    return public_url(text) if re.match(r"(?i)https?://", text := str(value)) else without_secrets(text)


def _check_kind(key: str, value: Any, default: Any) -> None:
    kinds: Any = {float: int | float, list: list | tuple, dict: dict | ConfigDict}.get(type(default), type(default))
    if key in OBJECTS[-3:] and not (callable(value) or value == ""):
        raise UserError(f"{key} is {value!r}; it must be a function, which only a recipe or the Python API can give.")
    is_object = key in OBJECTS and (hasattr(value, "shards") if key in ("data.train", "data.eval") else callable(value))
    if not (is_object or isinstance(value, kinds)):
        hint = " For rows in memory, use meshlm.InMemory(rows)." if key in ("data.train", "data.eval") else ""
        raise UserError(
            f"{key} is {without_secrets(repr(value))[:80]}; it must be of the same kind as {default!r}.{hint}"
        )


def _saved(file: str) -> dict[str, Any]:
    try:
        return flatten(_read_json(Path(file).expanduser().read_bytes(), file))
    except OSError as error:
        raise UserError(f"--config: {file} cannot be read: {error.strerror}.") from None


def _read_json(text: str | bytes, place: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except ValueError as error:
        raise UserError(f"{place} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f'{place} must hold a JSON object, such as {{"train": {{"steps": 100}}}}.')
    # A run's config.json also records what the run found, which is no setting.
    return {name: each for name, each in values.items() if "meshlm_format" not in values or name in base.get_config()}


def _entry(key: str, value: Any) -> Any:
    """A value in the mapping `key`."""
    if key not in _MAPPINGS_OF_VALUES or not isinstance(value, str):
        return value
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(value, value))
    except (ValueError, SyntaxError):
        return value


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def _check_known(key: str, known: Mapping[str, Any]) -> None:
    if key not in known:
        if inside := [other for other in known if other.startswith(f"{key}.")]:
            raise UserError(f"{key} is a section of the config. Set its keys, such as {inside[0]}.")
        name = key.rpartition(".")[2]
        same_name = [other for other in known if other.rpartition(".")[2] == {"lr": "learning_rate"}.get(name, name)]
        hint = f" Did you mean {' or '.join(same_name)}?" if same_name else suggest(key, known)
        raise UserError(f"Unknown config key {key}.{hint} configs/base.py lists every key.")


def _run_recipe(recipe: str) -> ConfigDict:
    shipped = {path.stem: path for path in FOLDER.glob("*.py") if path.stem not in ("loading", "presets", "reference")}
    path = Path(recipe) if Path(recipe).is_file() else shipped.get(recipe)
    if path is None:
        raise UserError(
            f"--config: no file or recipe named {recipe}.{suggest(Path(recipe).stem, shipped)}"
            f" The recipes are {', '.join(sorted(shipped))}."
        )
    if path.suffix != ".py":
        raise UserError(f"--config: {path} is not a recipe, which is a Python file that defines get_config(), or JSON.")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), which changes and returns base.get_config().")
    return config


def _parse(key: str, text: str, default: Any) -> Any:
    """Reads command-line text as a value of the default's type."""
    try:
        if isinstance(default, bool):
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if isinstance(default, dict):
            if text.lstrip().startswith("{"):
                return {str(name): value for name, value in _literal(text).items()}
            items = (item.strip().split("=") for item in text.split(",") if item.strip())
            return {name: _entry(key, value) for name, value in items}
        if isinstance(default, list | tuple):
            return type(default)(_literal(text or "[]"))
        return type(default)(text)
    except (AttributeError, KeyError, TypeError, ValueError, SyntaxError):
        expected = {bool: "true or false", int: "a whole number", float: "a number", dict: "NAME=VALUE,NAME=VALUE"}
        raise UserError(f"{key} takes {expected.get(type(default), 'a JSON list')}, not {text!r}.") from None
