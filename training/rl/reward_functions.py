"""The rewards that `objective.rewards` can give by name. Each returns a number for each completion."""

import math
import re
from collections.abc import Sequence
from typing import Any

from ...errors import UserError
from .answers import is_right

__all__ = ["exact_answer", "format", "length"]

# The group is atomic, so that a completion which repeats its tags does not take quadratic time.
_THINK_THEN_ANSWER = r"\s*<think>(?>.*?</think>\s*<answer>).*?</answer>\s*"


def exact_answer(completions: Sequence[str], column: str = "answer", **columns: Any) -> list[float | None]:
    """Gives 1 where the final answer equals that in `column`, and None for a row without one.

    A final answer is the last one in \\boxed{}, in <answer> tags or after a #### that is no heading. In a text without
    these, it is the last number or formula. Mathematics is compared by value, and words without regard to case.
    """
    answers = next((values for name, values in columns.items() if name.strip().lower() == column.lower()), None)
    if answers is None:
        raise UserError(
            f'The rows have no column {column}. Name the answers\' column with "arguments": {{"column": NAME}}.'
        )

    def reward(completion: str, answer: Any) -> float | None:
        is_missing = answer is None or not str(answer).strip() or (isinstance(answer, float) and math.isnan(answer))
        return None if is_missing else float(is_right(completion, str(answer)))

    return [reward(text, answer) for text, answer in zip(_with_prefixes(completions, columns), answers, strict=True)]


def format(completions: Sequence[str], pattern: str = _THINK_THEN_ANSWER, **columns: Any) -> list[float]:
    """Gives 1 where the whole completion matches the regular expression, in which a dot matches line ends too.

    Where the prompt has already opened <think>, the completion is judged with that opening before it.
    """
    return [float(re.fullmatch(pattern, text, re.DOTALL) is not None) for text in _with_prefixes(completions, columns)]


def length(completion_ids: Sequence[Sequence[int]], free: int = 0, limit: int = 256) -> list[float]:
    """Gives 0 up to `free` tokens, and then falls linearly to −1 at `limit` (arXiv 2503.14476's overlong penalty)."""
    if limit <= free:
        raise UserError(f"Its limit, {limit}, must be above free, {free}.")
    return [-min(max(len(ids) - free, 0) / (limit - free), 1.0) for ids in completion_ids]


def _with_prefixes(completions: Sequence[str], columns: dict[str, Any]) -> list[str]:
    """Returns the completions, each after the <think> that its prompt has opened, if there is one."""
    prefixes = columns.get("completion_prefixes", [""] * len(completions))
    return [prefix + completion for prefix, completion in zip(prefixes, completions, strict=True)]
