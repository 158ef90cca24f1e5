"""Endless runs of examples that go on from any position: a streamed source, a loaded one, and a mixture of them.

A position is a small JSON value. Every host reads the same examples, so it does not depend on their number.
"""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any

from ..errors import UserError
from .cutting import Counts, Place
from .encoding import Corpus, EncodeOptions, encode, nothing_left
from .examples import Example
from .readers.prefetch import prefetch
from .sources import DataSource, Shuffle, permuted
from .tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)
Position = dict[str, Any]  # of one source; "epoch" counts its finished passes
Examples = Generator[tuple[Example, Position], None, None]  # each with the position after it
_HEAD = 64  # the first examples of a stream, which are checked, shown and hashed before it starts
_UNSHUFFLED_TOKENS = 2**16  # a window that only serves to work ahead


def hash_examples(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for sequence in (sequence for example in examples for sequence in example):
        digest.update(sequence.tokens.tobytes() + sequence.trained.tobytes())
        if sequence.origin:
            digest.update(json.dumps(sorted(sequence.origin.columns.items()), default=str).encode())
    return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A small source in a mixture."""

    source: DataSource
    corpus: Corpus
    seed: tuple[int, ...] | None

    @property
    def size(self) -> int:
        return len(self.corpus.examples)

    def fingerprint(self) -> str:
        return hash_examples(self.corpus.examples)

    def examples(self, position: Position | None) -> Examples:
        first, taken = (position["epoch"], position["taken"]) if position else (0, 0)
        for epoch in itertools.count(first):
            examples = permuted(self.corpus.examples, (*self.seed, epoch)) if self.seed else self.corpus.examples
            for count, example in enumerate(examples[taken:], taken + 1):
                yield example, {"epoch": epoch + count // len(examples), "taken": count % len(examples)}
            taken = 0


@dataclasses.dataclass(frozen=True)
class Stream:
    """Shuffled by blocks, then within windows. A position names a window's start, so a resume reads just that again."""

    source: DataSource
    tokenizer: Tokenizer
    options: EncodeOptions
    seed: tuple[int, ...] | None
    window_tokens: int
    size: int | None = None  # the number of examples in one epoch, where they have been counted
    spools: bool = True  # see `Shuffle`

    def shuffle(self, epoch: int) -> Shuffle | None:
        """Returns the order of the blocks in that epoch. At about four bytes a token, a window draws on 16 of them."""
        return Shuffle((*self.seed, epoch), math.ceil(self.window_tokens / 4), self.spools) if self.seed else None

    def head(self) -> Corpus:
        corpus = Corpus()
        found = encode(self.source.records(), self.tokenizer, self.options, corpus)
        corpus.examples += (example for _, example in itertools.islice(found, _HEAD))
        if not corpus.examples:
            raise nothing_left(self.source, corpus)
        return corpus

    def fingerprint(self) -> str:
        return f"{self.source.mark().hex()} {hash_examples(self.head().examples)} {self.seed and self.window_tokens}"

    def examples(self, position: Position | None) -> Examples:
        position = position or {"epoch": 0}
        taken, expected = position.get("taken", 0), position.get("hash")
        with contextlib.closing(prefetch(self._windows(position), 1)) as windows:
            for examples, start, following in windows:
                if expected not in (None, start["hash"]):
                    raise UserError(
                        f"{self.source.key}: {self.source.source} has changed at the place where the run stopped."
                        " Undo the change to resume that run, or set run_dir to a new folder."
                    )
                for count, example in enumerate(examples[taken:], taken + 1):
                    yield example, following if count == len(examples) else start | {"taken": count}
                taken, expected = 0, None

    def _windows(self, position: Position) -> Generator[tuple[list[Example], Position, Position], None, None]:
        """Each with its own position and that of the next."""
        most = self.window_tokens if self.seed else _UNSHUFFLED_TOKENS
        number, counts = position.get("window", 0), Counts()
        start: Place = position.get("place", (None, 0))

        def window(following: Position) -> tuple[list[Example], Position, Position]:
            own = {"epoch": epoch, "window": number, "place": list(start), "hash": hash_examples(examples)}
            return permuted(examples, (*self.seed, epoch, 0, number)) if self.seed else examples, own, following

        for epoch in itertools.count(position["epoch"]):
            examples: list[Example] = []
            records, tokens = self.source.records(start[0], self.shuffle(epoch)), 0
            for place, example in encode(records, self.tokenizer, self.options, counts, start[1]):
                if tokens >= most:
                    yield window({"epoch": epoch, "window": number + 1, "place": list(place)})
                    examples, tokens, number, start = [], 0, number + 1, place
                examples.append(example)
                tokens += sum(len(sequence.tokens) for sequence in example)
            if not examples:
                raise nothing_left(self.source, counts)
            if epoch == position["epoch"] == 0 and (counts.cut or counts.dropped):
                dropped = f"{sum(counts.dropped.values()):,} dropped ({counts.reasons() or 'none'})"
                log.info("%s: of %d rows read, %d were cut and %s.", self.source.key, counts.rows, counts.cut, dropped)
            yield window({"epoch": epoch + 1})
            number, start = 0, (None, 0)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Takes turns by weight, with no chance in it, so every stretch of examples has the shares to within one or two."""

    members: list[Loaded | Stream]
    uses_all: bool = False  # a source that has made its passes drops out, and the others go on to their own ends

    def fingerprint(self) -> str:
        total = sum(member.source.weight for member in self.members)
        parts = [(member.source.weight / total, member.fingerprint()) for member in self.members]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def with_sizes(self, count: Callable[[Stream], int]) -> "Mixture":
        """Returns this mixture with the size of each stream, as `count` gives it."""
        return self.with_streams(lambda stream: dataclasses.replace(stream, size=count(stream)))

    def with_streams(self, change: Callable[[Stream], Stream]) -> "Mixture":
        """Returns this mixture with `change` applied to each member that is streamed."""
        members = [change(each) if isinstance(each, Stream) else each for each in self.members]
        return dataclasses.replace(self, members=members)

    def length(self, epochs: float) -> int | None:
        """Returns how many examples come until a source has made `epochs` passes, or None if a size is unknown."""
        sizes = [member.size for member in self.members if member.size is not None]
        if len(sizes) < len(self.members):
            return None
        counts = [math.ceil(epochs * size) for size in sizes]
        if self.uses_all:
            return sum(counts)
        last = min(self._turn(index, count - 1) for index, count in enumerate(counts))
        return sum(
            bisect.bisect(range(count), last, key=lambda drawn, index=index: self._turn(index, drawn))  # type: ignore[misc]
            for index, count in enumerate(counts)
        )

    def batches(
        self, size: int, epochs: float, position: Any = None
    ) -> Generator[tuple[list[Example], Any, bool], None, None]:
        """Each with the position after it, and whether it is the last: a source has then made `epochs` passes."""
        indices = range(len(self.members))
        drawn = list(position["drawn"]) if position else [0 for _ in indices]
        places: list[Any] = list(position["sources"]) if position else [None for _ in indices]
        length = self.length(epochs) if epochs < math.inf else None
        # A run that began before files were spooled has no such entry, and must keep its order.
        spools = position.get("spools", False) if position else True
        members = self.with_streams(lambda stream: dataclasses.replace(stream, spools=spools)).members

        def finished(index: int) -> bool:
            return bool(places[index]) and places[index]["epoch"] >= epochs

        def ended() -> bool:
            if length is not None:
                return sum(drawn) >= length
            return (all if self.uses_all else any)(map(finished, indices))

        with contextlib.ExitStack() as cleanup:
            runs = [cleanup.enter_context(contextlib.closing(members[i].examples(places[i]))) for i in indices]
            while not ended():
                batch: list[Example] = []
                while len(batch) < size and not ended():
                    waiting = (index for index in indices if not (self.uses_all and finished(index)))
                    _, index = min(self._turn(index, drawn[index]) for index in waiting)
                    example, places[index] = next(runs[index])
                    drawn[index] += 1
                    batch.append(example)
                yield batch, {"drawn": list(drawn), "sources": list(places), "spools": spools}, ended()

    def _turn(self, index: int, drawn: int) -> tuple[float, int]:
        return (drawn + 0.5) / self.members[index].source.weight, index
