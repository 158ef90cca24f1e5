"""Tokenized examples: what the readers produce and the packer consumes."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError


class Origin(NamedTuple):
    """The row that a sequence comes from, for the objectives that need more than its tokens."""

    where: str  # the file, and the line or row
    columns: Mapping[str, Any]
    prompt: Any = None  # text or messages, where the sequence is a prompt to be completed
    reward: float = 0.0  # this and the next are set once it is
    truncated: bool = False


@dataclasses.dataclass(frozen=True)
class TokenSequence:
    """One run of tokens. `trained[i]` says that token i is predicted from those before it; `trained[0]` is False."""

    tokens: np.ndarray  # int32 [length]
    trained: np.ndarray  # bool [length]; see also `at_end`
    starts: np.ndarray | None = None  # in a row of joined documents, where each begins; none attends another
    origin: Origin | None = None
    # Of a tree in depth-first order, each token's depth: it follows the latest token that is one less deep.
    positions: np.ndarray | None = None


# The sequences that one loss term needs together: one for SFT; chosen, then rejected, for a preference pair.
Example = tuple[TokenSequence, ...]
Edit = Callable[[list[Example], int], Any]  # the user's `data.edit`


def at_end(tokens: Any) -> TokenSequence:
    """A sequence whose one target lies past its end, and so is read from the last token's hidden state."""
    return TokenSequence(np.asarray(tokens, np.int32), np.arange(len(tokens) + 1) == len(tokens))


def completed(prompt: TokenSequence, completion: list[int], reward: float = 0.0, truncated: bool = False) -> Example:
    """The prompt, with `completion` in place of the token that stood in for it."""
    assert prompt.origin is not None
    tokens = np.concatenate([prompt.tokens[:-1], np.array(completion, np.int32)])
    origin = prompt.origin._replace(reward=reward, truncated=truncated)
    return (TokenSequence(tokens, np.arange(len(tokens)) >= len(prompt.tokens) - 1, origin=origin),)


def edited(edit: Edit, examples: list[Example], step: int, max_length: int) -> list[Example]:
    """What the user's function makes of a copy of a step's examples, checked."""

    def as_arrays(each: TokenSequence) -> TokenSequence:
        return dataclasses.replace(
            each, tokens=np.asarray(each.tokens, np.int32), trained=np.asarray(each.trained, bool)
        )

    try:
        result = [tuple(map(as_arrays, example)) for example in edit(copy.deepcopy(examples), step)]
    except Exception as error:  # the user's own code, or what it returned
        raise UserError(f"data.edit failed at step {step + 1}: {type(error).__name__}: {error}") from error
    sequences = [each for example in result for each in example]
    if [*map(len, result)] != [*map(len, examples)] or not all(
        len(each.trained) == len(each.tokens) <= max_length
        and each.tokens.min(initial=0) >= 0
        and (each.positions is None or len(each.positions) == len(each.tokens))
        for each in sequences
    ):
        raise UserError(
            f"data.edit, at step {step + 1}, must return {len(examples)} examples of {len(examples[0])} sequence(s),"
            f" each with at most data.max_length={max_length} token ids and as many entries in `trained`, and in any"
            " `positions`."
        )
    return result
