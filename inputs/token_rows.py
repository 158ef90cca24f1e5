"""Rows that hold token ids in place of text."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UserError
from .examples import Example, TokenSequence
from .tokenizer.chat_template import common_length

_MASKS = ("completion_mask", "assistant_masks")
_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
ID_COLUMNS = ("input_ids", "labels", "attention_mask", *_MASKS, *_PAIR)
_IGNORED = -100  # the label of a token that is not trained


def parse_ids(values: Mapping[str, Any], paired: bool, train_all: bool, columns: Mapping[str, str]) -> Example | None:
    """The ids as they are, with no BOS or EOS added. None for a row without ids, or if `columns` names text."""
    if columns.keys() - set(ID_COLUMNS):
        return None
    found = {name.strip().lower(): value for name, value in values.items() if value is not None}
    row = {name.replace("_input_ids", "_ids"): value for name, value in found.items()}
    for ours, theirs in columns.items():
        if theirs.strip().lower() not in found:
            raise UserError(
                f"data.columns names the column {theirs!r}, which this row lacks. It has: {', '.join(values)}."
            )
        row[ours] = found[theirs.strip().lower()]
    if "chosen_ids" in row and "rejected_ids" in row and (paired or "input_ids" not in row):
        prompt, *answers = (_integers(row, name) for name in _PAIR)
        start = len(prompt) if "prompt_ids" in row else common_length(*(each.tolist() for each in answers))
        wholes = [np.concatenate([prompt, answer]) for answer in answers[: 1 + paired]]
        return tuple(_sequence(whole, np.arange(len(whole)) >= (0 if train_all else start)) for whole in wholes)
    if "input_ids" not in row:
        return None
    if paired:
        if {"chosen", "rejected"} <= row.keys():
            return None
        raise UserError("a preference objective needs chosen_ids and rejected_ids, but this row has input_ids.")

    tokens = _integers(row, "input_ids")
    beside = {name: _integers(row, name) for name in ("labels", "attention_mask", *_MASKS) if name in row}
    trained = np.ones(len(tokens), bool)
    for name, each in beside.items():
        if len(each) != len(tokens):
            raise UserError(f"{name} has {len(each)} entries, but input_ids has {len(tokens)}.")
        if name == "labels" and ((each != tokens) & (each != _IGNORED)).any():
            raise UserError(f"each label must be {_IGNORED} or equal its input id. Do not shift the labels.")
        if not train_all:
            trained &= each != (_IGNORED if name == "labels" else 0)
    real = beside.get("attention_mask", np.ones(len(tokens))) != 0
    return (_sequence(tokens[real], trained[real]),)


def parse_prompt_ids(values: Mapping[str, Any], columns: Mapping[str, str]) -> list[int] | None:
    """A row's prompt_ids, or else its input_ids; None if it has neither, or if `columns` names text."""
    found = {name.strip().lower(): value for name, value in values.items() if value is not None}
    names = (columns.get(name, name).strip().lower() for name in ("prompt_ids", "input_ids"))
    if columns.keys() - set(ID_COLUMNS) or (name := next((name for name in names if name in found), None)) is None:
        return None
    ids = _integers(found, name)
    return _sequence(ids, np.zeros(len(ids), bool)).tokens.tolist()


def _integers(row: Mapping[str, Any], name: str) -> np.ndarray:
    value = row.get(name, [])
    with contextlib.suppress(ValueError):
        array = np.atleast_1d(json.loads(value) if isinstance(value, str) else value)  # a table's cell holds JSON
        if array.ndim == 1 and (array.dtype.kind in "iub" or not array.size):
            return array.astype(np.int64)
    raise UserError(f"{name} must be a list of whole numbers, not {str(value)[:60]}.")


def _sequence(tokens: np.ndarray, trained: np.ndarray) -> TokenSequence:
    if (wrong := tokens[(tokens < 0) | (tokens >= 2**31)]).size:
        raise UserError(f"{wrong[0]} is not a token id.")
    trained[:1] = False
    return TokenSequence(tokens.astype(np.int32), trained)
