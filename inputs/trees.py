"""Lays a conversation's trained turns out as one prefix tree of tokens.

Where a template only appends, the tree is a single path. Where it rewrites earlier turns, each turn as the model wrote
it is a branch, and the path goes on with that turn as later contexts have it. Shared tokens are there once.
"""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .conversations.control_tokens import ControlTokens
from .conversations.turns import Turn
from .examples import Origin, TokenSequence
from .tokenizer.chat_template import common_length


class SplitTurn(NamedTuple):
    """A turn as segments of text, which are tokenized apart. Only those that the previous turn lacks are here."""

    kept: int  # how many of the previous turn's segments come first
    context: list[str]
    ending: list[str]  # the last of `context` once more, and the answer with it
    merges: bool


def split_turns(turns: Iterable[Turn], tokens: ControlTokens) -> list[SplitTurn]:
    found, previous, starts = [], "", [0]
    for turn in turns:
        # The first segment that is redone begins with a control token that both texts have in full.
        kept = max(bisect.bisect(starts, common_length(previous, turn.context) - tokens.longest) - 1, 0)
        context = tokens.split(turn.context[starts[kept] :])
        ending = tokens.split(context[-1] + turn.answer)
        starts[kept:] = itertools.accumulate(map(len, (context[:-1] + ending)[:-1]), initial=starts[kept])
        found.append(SplitTurn(kept, context, ending, turn.merges))
        previous = turn.context + turn.answer
    return found


def segments_of(turns: Iterable[SplitTurn]) -> Iterator[str]:
    return (segment for turn in turns for segment in (*turn.context, *turn.ending))


def grow_tree(
    turns: list[SplitTurn],
    ids: Mapping[str, list[int]],
    tokens: ControlTokens,
    stop_ids: Collection[int],
    trains_trailing: bool,
) -> TokenSequence:
    """Returns the turns as a tree, given the `ids` of each segment."""
    tree = _Tree()
    text_ids: list[int] = []  # of the previous turn's text, with each segment tokenized whole
    starts, agreed = [0], 0  # where those segments begin, and up to where the tree's path has these ids
    for turn in turns:
        del text_ids[starts[turn.kept] :], starts[turn.kept :]
        redone = min(len(text_ids), agreed)
        for segment in turn.context[:-1] + turn.ending:
            starts.append(len(text_ids))
            text_ids += ids[segment]
        last_start, prompt_end = starts[-len(turn.ending)], ids[turn.context[-1]]
        answer_start = last_start + common_length(prompt_end, text_ids[last_start:])
        path, agreed = text_ids[redone:], len(text_ids)
        if answer_start < last_start + len(prompt_end) and not turn.merges:
            # A token would span the boundary. The server sends the prompt's own ids, and the model must follow those.
            answer = tokens.encode_continuation(turn.ending[0][len(turn.context[-1]) :])
            rest = text_ids[last_start + len(ids[turn.ending[0]]) :]
            path, agreed = text_ids[redone:last_start] + prompt_end + answer + rest, answer_start
            answer_start = last_start + len(prompt_end)
        answer = path[answer_start - redone :]
        trailing = next((len(answer) - count for count, token in enumerate(answer, 1) if token in stop_ids), 0)
        tree.follow(redone, path, spare=trailing)
        tree.train(answer_start, redone + len(path) - (0 if trains_trailing else trailing))
    return tree.sequence()


def branches(sequence: TokenSequence) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each stretch in which every token follows the one before it."""
    forks = [] if sequence.positions is None else (np.flatnonzero(np.diff(sequence.positions) != 1) + 1).tolist()
    return itertools.pairwise([0, *forks, len(sequence.tokens)])


def cut_tree(tree: TokenSequence, length: int, keep: str) -> tuple[list[TokenSequence], bool]:
    """Returns trees of at most `length` tokens that train each token once, and whether any context was too long.

    `keep` says which end of the last turn's path stays.
    """
    assert tree.positions is not None
    offset = max(int(tree.positions[-1]) + 1 - length, 0) if keep == "end" else 0
    root = int(np.flatnonzero(tree.positions == offset)[-1])
    kept = root + np.flatnonzero(tree.positions[root:] < offset + length)
    tokens, trained, positions = tree.tokens[kept], tree.trained[kept], tree.positions[kept] - offset
    trained[0] = False

    parts, stop = [], 0
    path, targets = np.zeros(length, int), np.flatnonzero(trained)  # by position, the latest token that had it
    while (next_target := np.searchsorted(targets, stop)) < len(targets):
        start = int(targets[next_target])
        path[positions[stop:start]] = np.arange(stop, start)
        stop = min(start + length - int(positions[start]), len(tokens))
        own = np.concatenate([path[: positions[start]], np.arange(start, stop)])
        parts.append(_as_sequence(tokens[own], trained[own] & (own >= start), positions[own], tree.origin))
        path[positions[start:stop]] = np.arange(start, stop)
    return parts, len(kept) < len(tree.tokens)


class _Tree:
    """Tokens in depth-first order, which grow by one path at a time."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._trained: list[int] = []  # indices into the tokens
        self._path: list[int] = []  # the same, of the latest path
        self._spare = 0

    def follow(self, start: int, ids: list[int], spare: int) -> None:
        """Makes the path go on with `ids` after its first `start` tokens.

        The last `spare` of them come after an end of turn, and are not worth a branch of their own.
        """
        shared = start + common_length([self._tokens[index] for index in self._path[start:]], ids)
        if 0 < (left := len(self._path) - shared) <= self._spare:
            del self._tokens[-left:], self._positions[-left:]
            while self._trained and self._trained[-1] >= len(self._tokens):
                self._trained.pop()
        new = ids[shared - start :]
        self._path[shared:] = range(len(self._tokens), len(self._tokens) + len(new))
        self._tokens += new
        self._positions += range(shared, shared + len(new))
        self._spare = min(spare, len(new))

    def train(self, start: int, stop: int) -> None:
        self._trained += self._path[max(start, 1) : stop]  # nothing comes before the first token to predict it from

    def sequence(self) -> TokenSequence:
        trained = np.zeros(len(self._tokens), bool)
        trained[self._trained] = True
        return _as_sequence(np.array(self._tokens, np.int32), trained, np.array(self._positions, np.int32))


def _as_sequence(
    tokens: np.ndarray, trained: np.ndarray, positions: np.ndarray, origin: Origin | None = None
) -> TokenSequence:
    is_path = not len(tokens) or positions[-1] == len(tokens) - 1
    return TokenSequence(tokens, trained, origin=origin, positions=None if is_path else positions)
