"""One pass over a source that counts its rows, examples and tokens, and the cache that spares a second pass."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .. import hosts, storage
from .cutting import Counts
from .encoding import encode
from .examples import Example
from .readers.records import Cursor, Record
from .sources import Shuffle
from .streams import Loaded, Stream

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Survey(Counts):
    """What one epoch of a source holds."""

    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    largest_id: int = 0

    def count(self, example: Example) -> None:
        self.examples += 1
        for sequence in example:
            self.tokens += len(sequence.tokens)
            self.trained_tokens += int(np.count_nonzero(sequence.trained))
            self.largest_id = max(self.largest_id, int(sequence.tokens.max(initial=0)))

    def __str__(self) -> str:
        dropped = sum(self.dropped.values())
        return (
            f"{self.rows:,} rows, {self.cut:,} cut, {dropped:,} dropped{f' ({self.reasons()})' if dropped else ''};"
            f" {self.examples:,} examples with {self.tokens:,} tokens, {self.trained_tokens:,} of them trained"
        ) + (f". {self.columns_left_out()}" if self.left_out else "")


def survey(member: Loaded | Stream) -> Survey:
    """Reads and tokenizes every row, so a bad one raises here. Every host must call it, and each tokenizes a share."""
    if isinstance(member, Loaded):
        corpus = member.corpus
        found = Survey(rows=corpus.rows, cut=corpus.cut, dropped=corpus.dropped, left_out=corpus.left_out)
        for example in corpus.examples:
            found.count(example)
        return found
    # In the files' own order, an error can give the number of its row.
    found, has_long_text = _read(member, shuffle=None)
    if has_long_text and member.seed and not member.options.joined:
        # A shuffled text file is cut into windows block by block, which makes a few more of them.
        found, _ = _read(member, shuffle=member.shuffle(epoch=0))
    return found


def count_examples(stream: Stream) -> int:
    """Returns the number of examples in one epoch, from the cache of any host that has it, or else by a survey.

    A source's metadata cannot give it: rows may be filtered, dropped for their length, or joined.
    """
    file = _cache_file(stream)
    known = [size for size in hosts.gather(_read_cache(file)) if size]
    if known:
        return known[0]
    log.info("Counting the examples of %s to find the last step. With train.steps this is skipped.", stream.source.key)
    found = survey(stream)
    log.info("%s: %s.", stream.source.key, found)
    if file:
        with contextlib.suppress(OSError):  # without a writable cache, the next run counts again
            storage.write(file, str(found.examples).encode())
    return found.examples


def _read(stream: Stream, shuffle: Shuffle | None) -> tuple[Survey, bool]:
    """Returns the counts of all hosts together, and whether the source has a text file that is read in pieces."""
    own, has_long_text = Survey(), False
    host, host_count = hosts.index(), hosts.count()

    def share(records: Iterable[tuple[Cursor, Record]]) -> Iterator[tuple[Cursor, Record]]:
        nonlocal has_long_text
        for number, (cursor, record) in enumerate(records):
            has_long_text = has_long_text or record.piece is not None
            if host == (0 if record.piece else number % host_count):  # a text's pieces must stay together
                yield cursor, record

    with tqdm(
        stream.source.records(shuffle=shuffle),
        desc=f"Reading {stream.source.key}",
        total=stream.source.stated_rows(),
        unit=" rows",
        mininterval=1.0,
        leave=False,
        disable=not hosts.is_first(),
    ) as records:
        for _, example in encode(share(records), stream.tokenizer, stream.options, own):
            own.count(example)

    total = _add_up([Survey(**each) for each in hosts.gather(vars(own))])
    if stream.options.joined:  # each host's share ends in a short row of its own
        total.examples = -(-total.tokens // stream.options.max_length)
    return total, has_long_text


def _add_up(shares: list[Survey]) -> Survey:
    sums: dict[str, Any] = {
        name: sum(getattr(share, name) for share in shares)
        for name in ("rows", "cut", "examples", "tokens", "trained_tokens")
    }
    for name in ("dropped", "left_out"):
        sums[name] = sum((collections.Counter(getattr(share, name)) for share in shares), collections.Counter[str]())
    return Survey(**sums, largest_id=max(share.largest_id for share in shares))


def _cache_file(stream: Stream) -> Path | None:
    """Returns None where the count also depends on Python objects, whose changes no key could tell."""
    source, options = stream.source, stream.options
    if not isinstance(source.source, str) or any((source.filter, source.map, options.tokenize, options.encoder)):
        return None
    parts = [stream.fingerprint(), stream.tokenizer.fingerprint(), stream.tokenizer.chat_template]
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))]  # it decides what is kept
    rows = [source.split, source.commit, source.eval_share, source.held_out]
    key = json.dumps([*parts, repr(options), repr(source.options), rows, code])
    return storage.cache_folder() / "counts" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _read_cache(file: Path | None) -> int | None:
    try:
        return int(file.read_text()) if file else None
    except (OSError, ValueError):
        return None
