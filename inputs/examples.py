"""Tokenized examples: what the readers produce and the packer consumes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Origin(NamedTuple):
    """The row that a sequence comes from, for the objectives that need more than its tokens."""

    where: str  # the file, and the line or row
    columns: Mapping[str, Any]
    prompt: Any = None  # text or messages, where the sequence is a prompt to be completed
    reward: float = 0.0  # this and the next are set once it is
    truncated: bool = False


@dataclasses.dataclass(frozen=True)
class Sequence:
    """One run of tokens. `trained[i]` says that token i is predicted from those before it; `trained[0]` is False."""

    tokens: np.ndarray  # int32 [length]
    trained: np.ndarray  # bool [length]; see also `at_end`
    starts: np.ndarray | None = None  # in a row of joined documents, where each begins; none attends another
    origin: Origin | None = None


# The sequences that one loss term needs together: one for SFT; chosen, then rejected, for a preference pair.
Example = tuple[Sequence, ...]


def at_end(tokens: Any) -> Sequence:
    """A sequence whose one target lies past its end, and so is read from the last token's hidden state."""
    return Sequence(np.asarray(tokens, np.int32), np.arange(len(tokens) + 1) == len(tokens))


def completed(prompt: Sequence, completion: list[int], reward: float = 0.0, truncated: bool = False) -> Example:
    """The prompt, with `completion` in place of the token that stood in for it."""
    assert prompt.origin is not None
    tokens = np.concatenate([prompt.tokens[:-1], np.array(completion, np.int32)])
    origin = prompt.origin._replace(reward=reward, truncated=truncated)
    return (Sequence(tokens, np.arange(len(tokens)) >= len(prompt.tokens) - 1, origin=origin),)
