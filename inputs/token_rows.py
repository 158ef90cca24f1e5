"""Reads rows that hold token ids in place of text."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UserError
from .examples import Example, TokenSequence
from .tokenizer.prefixes import common_prefix_length

_MASK_COLUMNS = ("completion_mask", "assistant_masks")
_PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
ID_COLUMNS = ("input_ids", "labels", "attention_mask", *_MASK_COLUMNS, *_PAIR_COLUMNS)
_IGNORE_INDEX = -100  # the label of a token that is not trained


def parse_ids(values: Mapping[str, Any], paired: bool, train_all: bool, columns: Mapping[str, str]) -> Example | None:
    """Returns a row's ids as they are, with no BOS or EOS added.

    Returns None for a row without ids, and if `columns`, which is `data.columns`, names a column of text. With
    `train_all`, labels and masks do not limit what is trained.
    """
    if columns.keys() - set(ID_COLUMNS):
        return None
    stored = _by_lower_case_name(values)
    row = {name.replace("_input_ids", "_ids"): value for name, value in stored.items()}
    for standard_name, column in columns.items():
        if column.strip().lower() not in stored:
            raise UserError(
                f"data.columns names the column {column!r}, which this row lacks. It has: {', '.join(values)}."
            )
        row[standard_name] = stored[column.strip().lower()]

    if "chosen_ids" in row and "rejected_ids" in row and (paired or "input_ids" not in row):
        return _parse_pair(row, train_all, with_rejected=paired)
    if "input_ids" not in row:
        return None
    if not paired:
        return (_parse_single(row, train_all),)
    if {"chosen", "rejected"} <= row.keys():  # the pair is there as text
        return None
    raise UserError("a preference objective needs chosen_ids and rejected_ids, but this row has input_ids.")


def parse_prompt_ids(values: Mapping[str, Any], columns: Mapping[str, str]) -> list[int] | None:
    """Returns a row's prompt_ids, or else its input_ids, or None if it has neither or if `columns` names text."""
    if columns.keys() - set(ID_COLUMNS):
        return None
    stored = _by_lower_case_name(values)
    for standard_name in ("prompt_ids", "input_ids"):
        column = columns.get(standard_name, standard_name).strip().lower()
        if column in stored:
            ids = _integers(stored, column)
            return _checked_sequence(ids, trained=np.zeros(len(ids), bool)).tokens.tolist()
    return None


def _parse_pair(row: Mapping[str, Any], train_all: bool, with_rejected: bool) -> Example:
    """Returns the prompt with each answer. Without prompt_ids, the prompt is the answers' common prefix."""
    prompt, chosen, rejected = (_integers(row, name) for name in _PAIR_COLUMNS)
    if train_all:
        start = 0
    elif "prompt_ids" in row:
        start = len(prompt)
    else:
        start = common_prefix_length(chosen.tolist(), rejected.tolist())
    answers = (chosen, rejected) if with_rejected else (chosen,)
    sequences = [np.concatenate([prompt, answer]) for answer in answers]
    return tuple(_checked_sequence(tokens, trained=np.arange(len(tokens)) >= start) for tokens in sequences)


def _parse_single(row: Mapping[str, Any], train_all: bool) -> TokenSequence:
    """Returns input_ids without padding. A token is trained unless its label or one of its masks says otherwise."""
    tokens = _integers(row, "input_ids")
    per_token = {name: _integers(row, name) for name in ("labels", "attention_mask", *_MASK_COLUMNS) if name in row}
    trained = np.ones(len(tokens), bool)
    for name, entries in per_token.items():
        if len(entries) != len(tokens):
            raise UserError(f"{name} has {len(entries)} entries, but input_ids has {len(tokens)}. They must be equal.")
        if name == "labels" and ((entries != tokens) & (entries != _IGNORE_INDEX)).any():
            raise UserError(f"each label must be {_IGNORE_INDEX} or equal its input id. Do not shift the labels.")
        if not train_all:
            trained &= entries != (_IGNORE_INDEX if name == "labels" else 0)
    is_real = per_token.get("attention_mask", np.ones(len(tokens))) != 0
    return _checked_sequence(tokens[is_real], trained=trained[is_real])


def _by_lower_case_name(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in values.items() if value is not None}


def _integers(row: Mapping[str, Any], name: str) -> np.ndarray:
    """Returns a column as int64 [length], which is empty if the row lacks that column."""
    value = row.get(name, [])
    with contextlib.suppress(ValueError):
        array = np.atleast_1d(json.loads(value) if isinstance(value, str) else value)  # a table's cell holds JSON
        if array.ndim == 1 and (array.dtype.kind in "iub" or not array.size):
            return array.astype(np.int64)
    raise UserError(f"{name} must be a list of whole numbers, not {str(value)[:60]}.")


def _checked_sequence(tokens: np.ndarray, trained: np.ndarray) -> TokenSequence:
    invalid = tokens[(tokens < 0) | (tokens >= 2**31)]
    if invalid.size:
        raise UserError(f"{invalid[0]} is not a token id. An id must be at least 0, and below the vocabulary's size.")
    trained[:1] = False  # nothing predicts the first token
    return TokenSequence(tokens.astype(np.int32), trained)
