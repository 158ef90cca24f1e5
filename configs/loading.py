"""Builds a config from a recipe and overrides, and checks its values."""

import ast
import functools
import json
import math
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..errors import UserError, check_choice, suggest
from . import base
from .presets import PRESETS

FOLDER = Path(__file__).parent
DTYPES = ("auto", "float32", "bfloat16", "float16")
FORMATS = ("none", "int8", "int6", "int4", "nf4", "fp8")
PATTERNS = ("lora.targets", "lora.train", "quant.skip", "prune.targets", "optimizer.decayed")
# Keys whose value is a dictionary with names of the user's choosing. On the command line, the last three take literals.
MAPPINGS = ("data.columns", "mesh.rules", "serve.adapters", "model.fields", "model.tiles", "optimizer.arguments")
# Keys that select from a table of code (objectives, kernels, optimizers) are checked against that table.
CHOICES = {
    "model.dtype": DTYPES,
    "model.param_dtype": DTYPES,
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
        if isinstance(value, Mapping) and prefix + name not in MAPPINGS:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def load_config(recipe: str = "", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config of `recipe` (a file, or a shipped recipe's name) with `overrides`, whose values may be text."""
    config = _run_recipe(recipe) if recipe else base.get_config()
    defaults = flatten(base.get_config())
    for key, value in (overrides or {}).items():
        parent, _, name = key.rpartition(".")
        if parent in MAPPINGS:
            key, value = parent, {**flatten(config)[parent], name: _entry(parent, value)}
        _check_known(key, defaults)
        section, _, name = key.rpartition(".")
        holder = config[section] if section else config
        holder[name] = _parse(key, value, defaults[key]) if isinstance(value, str) else value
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
        if not _same_kind(value, defaults[key]) and not (key == "optimizer.schedule" and callable(value)):
            raise UserError(f"{key} is {value!r}; it must be of the same kind as {defaults[key]!r}.")
        if key in CHOICES:
            check_choice(key, value, CHOICES[key])
        if isinstance(value, int | float) and not key.startswith("mesh."):
            if not math.isfinite(value) or value < 0 or (value == 0 and key in POSITIVE):
                raise UserError(f"{key} is {value}; it must be {'above 0' if key in POSITIVE else '0 or more'}.")
            if value >= BELOW.get(key, math.inf):
                raise UserError(f"{key} is {value}; it must be below {BELOW[key]}.")


def plain(value: Any) -> Any:
    """A config or a value as JSON holds it. Functions go by their names."""
    if isinstance(value, ConfigDict | Mapping):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, functools.partial):
        simple = str | int | float | None
        given = [
            each if isinstance(each, simple) else type(each).__name__
            for each in (*value.args, *value.keywords.values())
        ]
        return f"{plain(value.func)} with {given}"
    return f"function {getattr(value, '__qualname__', type(value).__name__)}" if callable(value) else value


def _same_kind(value: Any, default: Any) -> bool:
    kinds: Any = {float: int | float, list: list | tuple, tuple: list | tuple}.get(type(default), type(default))
    return isinstance(value, kinds)


def _entry(key: str, value: Any) -> Any:
    """A value in the mapping `key`."""
    if key not in MAPPINGS[-3:] or not isinstance(value, str):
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
        raise UserError(f"--config: {path} is not a recipe, which is a Python file that defines get_config().")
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
