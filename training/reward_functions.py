"""The rewards that `objective.rewards` can give by name. Each returns a number for each completion."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from ..errors import UserError

__all__ = ["exact_answer", "format", "length"]

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
_MARKED = re.compile(
    r"####([^\n]+(?=\s*\Z)|[-$\d.,/ ]+(?=\n))|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>(.*?)</answer>", re.DOTALL
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_LONGEST_NUMBER = 400  # characters; Python refuses to read some thousands


def exact_answer(completions: Sequence[str], column: str = "answer", **columns: Any) -> list[float | None]:
    """1 where the final answer equals that in `column`; None for a row without one.

    A final answer is the last one in \\boxed{}, in <answer> tags or after a #### that is no heading. Numbers are
    compared by value, and other answers without regard to case and spaces. An unmarked text stands for its last number.
    """
    answers = next((each for name, each in columns.items() if name.strip().lower() == column.lower()), None)
    if answers is None:
        raise UserError(f'The rows have no column {column}. Name theirs with "arguments": {{"column": NAME}}.')

    def right(completion: str, answer: Any) -> bool:
        (given, marked), (expected, _) = _final(completion), _final(str(answer))
        if _NUMBER.fullmatch(expected):
            numbers = [] if marked and re.search(r"\\(?!text|%)[a-z]|\^", given) else _NUMBER.findall(given)
            return [_value(each) for each in (numbers if marked else numbers[-1:])] == [_value(expected)]
        return given.casefold().split() == expected.casefold().split()

    pairs = zip(completions, answers, strict=True)
    return [None if answer in (None, "") else float(right(completion, answer)) for completion, answer in pairs]


def format(
    completions: Sequence[str], pattern: str = r"\s*<think>.*?</think>\s*<answer>.*?</answer>\s*"
) -> list[float]:
    """1 where the whole completion matches the regular expression, in which a dot matches line ends too."""
    return [float(re.fullmatch(pattern, each, re.DOTALL) is not None) for each in completions]


def length(completion_ids: Sequence[Sequence[int]], free: int = 0, limit: int = 256) -> list[float]:
    """0 up to `free` tokens, falling in a line to −1 at `limit` (the overlong penalty of arXiv 2503.14476)."""
    if limit <= free:
        raise UserError(f"Its limit, {limit}, must be above free, {free}.")
    return [-min(max(len(each) - free, 0) / (limit - free), 1.0) for each in completion_ids]


def _final(text: str) -> tuple[str, bool]:
    """The answer, and whether it was marked as one."""
    text = _FRACTION.sub(r"\1/\2", text.replace("\u2212", "-").replace("{,}", ",").replace("\\$", "$"))
    marked = ["".join(groups) for groups in _MARKED.findall(text)]
    return (marked[-1] if marked else text).strip().removesuffix("."), bool(marked)


def _value(number: str) -> Fraction | str:
    return Fraction(re.sub("[$,]", "", number)) if len(number) < _LONGEST_NUMBER else number
