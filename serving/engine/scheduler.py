"""Decides what each step computes: continuous batching (Orca, OSDI 2022) over paged memory (arXiv 2309.06180).

There is no prefill phase and no decode phase. A sequence has tokens that are not in the cache yet, and a step takes
as many of them as its budget allows, oldest sequence first.
"""

import dataclasses
import hashlib
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .pages import Pages
from .request import Sampling


@dataclasses.dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]
    prompt_length: int
    limit: int  # the length at which it ends
    sampling: Sampling
    adapter: int = 0
    pending: int = 0  # tokens that the device is sampling, and that the host has not seen
    scored: int = 0  # prompt tokens, after the first, whose log-probability has been scheduled

    # While it runs:
    slot: int = -1  # its place in the sampler's state
    pages: list[int] = dataclasses.field(default_factory=list)
    digests: list[bytes] = dataclasses.field(default_factory=list)  # of the prefix that each full page ends
    computed: int = 0  # tokens that are in the cache, or scheduled to be
    rope_length: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def needed(self) -> int:
        """Tokens that must be in the cache to go on. The very last one never is."""
        return min(self.length, self.limit - 1)

    @property
    def unscored(self) -> range:
        """The positions that predict a prompt token whose log-probability is still wanted."""
        return range(self.scored, self.prompt_length - 1 if self.sampling.prompt_logprobs else 0)


class Chunk(NamedTuple):
    """A sequence's part in one step."""

    sequence: Sequence
    start: int
    tokens: list[int]  # -1 for one that only the device knows yet; the draft comes last
    draft: list[int]
    scores: range  # positions that predict a prompt token
    samples: range  # positions after which a token is drawn
    admitted: bool


class Limits(NamedTuple):
    sequences: int
    step_tokens: int
    page_size: int
    pages: int
    prefix_cache: bool = True
    draft_tokens: int = 0


class Scheduler:
    def __init__(self, limits: Limits, rope_length: Callable[[int], int] = lambda length: 0):
        self.limits, self._rope_length = limits, rope_length
        self.pages = Pages(limits.pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._slots = list(range(limits.sequences))
        self.cached_tokens = self.preemptions = 0

    def remove(self, sequence: Sequence) -> None:
        """Its pages are free at once: the device runs steps in order, so nothing overtakes one in flight."""
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.pages.release(sequence.pages)
        self._slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.digests, sequence.computed = -1, [], [], 0

    def schedule(self) -> list[Chunk]:
        chunks, budget, preemptions = [], self.limits.step_tokens, self.preemptions
        for sequence in list(self.running):
            if sequence.slot < 0 or sequence.computed >= sequence.needed or not budget:
                continue
            if self._rope_length(sequence.length) != sequence.rope_length:  # its cached keys have the old frequencies
                self._preempt(sequence)
                continue
            # The youngest give way, which in the end may be this one.
            while sequence.slot >= 0 and not self._reserve(sequence, sequence.needed):
                self._preempt(self.running[-1])
            if sequence.slot >= 0:
                chunks.append(self._chunk(sequence, budget, admitted=False))
                budget -= len(chunks[-1].tokens)
        while budget and self.waiting and preemptions == self.preemptions and self._admit(self.waiting[0]):
            chunks.append(self._chunk(self.running[-1], budget, admitted=True))
            budget -= len(chunks[-1].tokens)
        return chunks

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self, sequence: Sequence) -> bool:
        if not self._slots or sequence.pending:
            return False
        sequence.rope_length, size = self._rope_length(sequence.length), self.limits.page_size
        # A position whose prediction is wanted has to be computed, even if its keys are cached.
        reusable = sequence.unscored.start if sequence.unscored else sequence.needed - 1
        while self.limits.prefix_cache and (len(sequence.pages) + 1) * size <= reusable:
            digest = self._next_digest(sequence)
            if (page := self.pages.share(digest)) is None:
                break
            sequence.pages.append(page)
            sequence.digests.append(digest)
        if not self._reserve(sequence, sequence.needed):
            self.pages.release(sequence.pages)
            sequence.pages, sequence.digests = [], []
            return False
        sequence.slot, sequence.computed = self._slots.pop(), len(sequence.digests) * size
        self.cached_tokens += sequence.computed if len(sequence.tokens) == sequence.prompt_length else 0
        self.running.append(self.waiting.popleft())
        return True

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        missing = math.ceil(tokens / self.limits.page_size) - len(sequence.pages)
        if missing > self.pages.free:
            return False
        sequence.pages += [self.pages.take() for _ in range(missing)]
        return True

    def _chunk(self, sequence: Sequence, budget: int, admitted: bool) -> Chunk:
        start, end = sequence.computed, min(sequence.needed, sequence.computed + budget)
        draft = self._draft(sequence, budget - (end - start) - len(self.running)) if end == sequence.length else []
        tokens = sequence.tokens[start:end] + [-1] * (end - max(start, len(sequence.tokens))) + draft
        scores = range(sequence.scored, min(sequence.unscored.stop, end))
        samples = range(end - 1, end + len(draft)) if end == sequence.length else range(0)
        sequence.computed, sequence.scored = end, sequence.scored + len(scores)
        sequence.pending += bool(samples)

        # Published before they are written: a later sequence of this step reads them after all of its writes.
        full = min(end, len(sequence.tokens)) // self.limits.page_size if self.limits.prefix_cache else 0
        for page in sequence.pages[len(sequence.digests) : full]:
            sequence.digests.append(self._next_digest(sequence))
            self.pages.publish(page, sequence.digests[-1])
        return Chunk(sequence, start, tokens, draft, scores, samples, admitted)

    def _next_digest(self, sequence: Sequence) -> bytes:
        start = len(sequence.digests) * self.limits.page_size
        before = sequence.digests[-1] if sequence.digests else f"{sequence.rope_length} {sequence.adapter}".encode()
        tokens = np.array(sequence.tokens[start : start + self.limits.page_size], np.int32)
        return hashlib.sha256(before + tokens.tobytes()).digest()

    def _draft(self, sequence: Sequence, room: int) -> list[int]:
        """A guess at the next tokens. Penalties count the tokens so far, so a request that has them gets none."""
        most = min(self.limits.draft_tokens, room, sequence.limit - 1 - sequence.length)
        if most < 1 or sequence.sampling.penalizes or self._rope_length(sequence.length + most) != sequence.rope_length:
            return []
        draft = look_up(sequence.tokens, most)
        return draft if self._reserve(sequence, sequence.length + len(draft)) else []


def look_up(tokens: list[int], count: int) -> list[int]:
    """What followed the last three tokens, or else the last two, when they last appeared (prompt lookup decoding)."""
    array = np.array(tokens)
    for size in (3, 2):
        if len(array) > size:
            windows = np.lib.stride_tricks.sliding_window_view(array[:-1], size)
            if (matches := np.flatnonzero((windows == array[-size:]).all(1))).size:
                return np.resize(array[matches[-1] + size :], count).tolist()  # a loop is taken to go on
    return []
