"""Examples on their way to the device: ordered, packed, padded and sharded."""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from ..configs.loading import plain
from ..errors import UserError
from ..inputs.ahead import ahead
from ..inputs.encoding import EncodeOptions, describe, make_corpus
from ..inputs.examples import Edit, Example, completed, edited
from ..inputs.order import Order
from ..inputs.sources import Source, find_sources, has_eval
from ..inputs.streams import Loaded, Mixture, Stream, hash_examples
from ..inputs.tokenizer import Tokenizer
from .data_record import DataRecord
from .objective import Batch
from .program import Program
from .rewards import reward_columns
from .schedules import needs_last_step

log = logging.getLogger(__name__)
SAMPLED_STEPS = 64  # the shapes are fitted to this many steps at most
SAMPLED_TOKENS = 2**18  # and, of a stream, to the steps that hold about this many tokens


class Work(NamedTuple):
    """The examples of one step."""

    numbers: list[int]  # in `Feed.examples`; of a stream or a mixture, only their count has a meaning
    microbatches: list[Batch]
    tokens: int  # as if every sequence were written out
    computed_tokens: int  # after sharing and padding
    lengths: list[int]  # of each sequence, or of each document in joined rows
    position: Any  # a JSON value, from which `Feed.steps` goes on after this step
    last: bool  # the data has no further step
    distinct: tuple[int, int]  # the tokens that the layers compute and those that the head does, without padding
    prompts: Sequence[Example] = ()  # that the model has yet to complete; there are no microbatches until then


class _Chosen(NamedTuple):
    numbers: list[int]
    examples: list[Example]
    position: Any = None
    last: bool = False


@dataclasses.dataclass(frozen=True)
class _Extent:
    batch_size: int
    epochs: float  # infinite where the data repeats as needed
    steps: int  # the most; 0 for no limit


class Feed:
    """One small source is held in `examples`, and its steps are numbered. All else is a mixture, with positions."""

    def __init__(
        self,
        key: str,
        mixture: Mixture,
        extent: _Extent,
        program: Program,
        shapes: int,
        seed: int = 0,
        edit: Edit | None = None,
    ):
        self._key, self.mixture, self._extent, self._program, self._seed = key, mixture, extent, program, seed
        self.examples: Sequence[Example] = ()
        self.order: Order | None = None
        self.reference: np.ndarray | None = None  # [examples, sequences], where it is computed beforehand
        self._edit = edit
        ends = [extent.steps] if extent.steps else []
        first = mixture.members[0]
        if len(mixture.members) == 1 and isinstance(first, Loaded):
            self.examples = first.corpus.examples
            self.order = Order(len(self.examples), extent.batch_size, seed if first.seed else None)
            ends += [math.ceil(extent.epochs * self.order.steps_per_epoch)] if extent.epochs < math.inf else []
        elif extent.epochs < math.inf and (length := mixture.length(extent.epochs)):
            ends.append(math.ceil(length / extent.batch_size))
        self.length = min(ends, default=None)  # in steps; None for a stream that ends with its data
        steps = (program.objective.prepare(self._imagined(*each))[0] for each in enumerate(self._sample()))
        self._group = program.objective.group or 1
        needs = [each.need for examples in steps for each in program.packer.pack(examples, self._group)]
        self.shapes = program.shapes(needs, shapes)

    def steps(self, start: int = 0, stop: int | None = None, position: Any = None) -> Generator[Work, None, None]:
        """The work of steps `start` + 1 to `stop`, by default to the data's end, prepared ahead in a thread.

        `position` is that of step `start`. Without it, a stream is read from its beginning to get there.
        """

        def work() -> Generator[Work, None, None]:
            with contextlib.closing(self._choose(self.mixture, start, stop, position)) as steps:
                yield from (self._prepare(chosen, step) for step, chosen in enumerate(steps, start))

        return ahead(work(), 2)

    def fingerprint(self) -> str:
        return hash_examples(self.examples) if self.order else self.mixture.fingerprint()

    def _choose(self, mixture: Mixture, start: int, stop: int | None, position: Any) -> Generator[_Chosen, None, None]:
        stop = self.length if stop is None else stop
        if self.order:
            order = self.order.batches()
            for step in range(start, stop or 0):
                numbers = order[step]
                yield _Chosen(numbers, [self.examples[number] for number in numbers], None, step + 1 == self.length)
            return
        first = start if position else 0
        with contextlib.closing(mixture.batches(self._extent.batch_size, self._extent.epochs, position)) as batches:
            numbered = zip(itertools.count(first) if stop is None else range(first, stop), batches, strict=False)
            for step, (examples, after, last) in numbered:
                if step >= start:
                    yield _Chosen(list(range(len(examples))), examples, after, last or step + 1 == self.length)

    def _sample(self) -> Generator[list[Example], None, None]:
        # In the files' order, a stream has no window to fill first.
        unshuffled = self.mixture.with_streams(lambda stream: dataclasses.replace(stream, seed=None))
        stop, tokens = min(self.length or SAMPLED_STEPS, SAMPLED_STEPS), 0
        with contextlib.closing(self._choose(unshuffled, 0, stop, None)) as steps:
            for chosen in steps:
                yield chosen.examples
                tokens += sum(_lengths(chosen.examples))
                if tokens > SAMPLED_TOKENS and not self.order:
                    return

    def _prepare(self, chosen: _Chosen, step: int) -> Work:
        _check_ids(self._key, chosen.examples, self._program)
        work = Work(chosen.numbers, [], 0, 0, [], chosen.position, chosen.last, (0, 0), chosen.examples)
        return work if self._program.objective.group else self.pack(work, chosen.examples, step)

    def _imagined(self, step: int, examples: list[Example]) -> list[Example]:
        """Prompts with made-up completions, whose length varies from step to step, to fit the shapes to."""
        if not (group := self._program.objective.group):
            return examples
        most, length = self._program.completion_tokens, self._program.max_length
        share = (1, 1, 0.75, 0.5)[step % 4]
        return [
            completed(prompt, [member] * math.ceil(share * min(most, length + 1 - len(prompt.tokens))))
            for (prompt,) in examples
            for member in range(group)
        ]

    def pack(self, work: Work, examples: list[Example], step: int) -> Work:
        """`work`, with these examples as its microbatches."""
        if self._edit:
            examples = edited(self._edit, examples, step, self._program.max_length)
            _check_ids("data.edit's result", examples, self._program)
        numbers, (examples, given) = work.numbers, self._program.objective.prepare(examples)
        size = self._extent.batch_size * self._group
        given = {name: np.broadcast_to(np.float32(each), len(examples)) for name, each in given.items()}
        given = {name: np.pad(each, (0, size - len(examples))) for name, each in given.items()}
        salt = np.random.default_rng([self._seed, step]).integers(2**31, dtype=np.int32)
        batches, computed, distinct = [], 0, np.zeros(2, int)
        for microbatch in self._program.packer.pack(examples, self._group):
            shape = self.shapes.choose(microbatch.need)
            like = self._program.batch_like(shape, size)
            present = np.zeros(like.present.shape, np.float32)
            present[microbatch.examples] = 1
            reference = None
            if like.reference is not None:
                reference = np.zeros(like.reference.shape, np.float32)
                if self.reference is not None:
                    reference[: len(numbers)] = self.reference[numbers] * present[: len(numbers), None]
            rows = microbatch.padded(shape)
            batch = Batch(rows._replace(tag=rows.tag ^ salt), present, reference, given)
            batches.append(jax.tree.map(_to_devices, batch, like))
            computed += batch.rows.tokens.size
            distinct += np.sum([(len(row.tokens), len(row.slot_index)) for row in microbatch.rows], 0)
        lengths = _lengths(examples)
        return Work(
            numbers, batches, sum(lengths), computed, lengths, work.position, work.last, tuple(distinct.tolist())
        )


def _lengths(examples: Sequence[Example]) -> list[int]:
    sequences = (sequence for example in examples for sequence in example)
    edges = ([*([0] if each.starts is None else each.starts), len(each.tokens)] for each in sequences)
    return [int(length) for each in edges for length in np.diff(each)]


def _to_devices(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Every host packs the step alike, so that they agree without a word, and feeds its own devices' rows."""
    return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)


def make_feeds(
    config: ConfigDict,
    tokenizer: Tokenizer,
    program: Program,
    record: DataRecord,
    count: Callable[[Stream], int] | None = None,
) -> tuple[dict[str, Feed], int | None]:
    """Returns the feeds by config key, and the number of steps.

    `count` gives a stream's examples in one epoch. It is called only where the schedule or a part of an epoch depends
    on that. Otherwise the number of steps is None, and the run ends with its data. By default the `record` counts.
    """
    train, feeds = config.train, {}
    if not config.eval.only:
        if config.data.edit and program.precomputes:
            raise UserError("data.edit changes the examples, which objective.precompute_reference scores only once.")
        mixture = open_mixture(config, "train", tokenizer, program, record)
        if not train.steps and (train.epochs % 1 or needs_last_step(config.optimizer)):
            mixture = mixture.with_sizes(count or record.count_examples)
        extent = _Extent(train.batch_size, math.inf if train.steps else train.epochs, train.steps)
        feeds["data.train"] = Feed("data.train", mixture, extent, program, train.shapes, config.seed, config.data.edit)
    if has_eval(config.data):
        extent = _Extent(config.eval.batch_size or train.batch_size, 1, config.eval.steps)
        mixture = open_mixture(config, "eval", tokenizer, program, record)
        feeds["data.eval"] = Feed("data.eval", mixture, extent, program, 1)
    return feeds, None if config.eval.only else feeds["data.train"].length


def open_mixture(config: ConfigDict, part: str, tokenizer: Tokenizer, program: Program, record: DataRecord) -> Mixture:
    """Loads the small sources of `part`, "train" or "eval", looks into the large ones, and logs what it finds."""
    data, objective = config.data, program.objective
    sources = [record.pin(source) for source in find_sources(data, part)]
    if data.eval_share:
        sources = _with_rows_after_split(sources)
    answer_tokens = program.completion_tokens if objective.group else 0
    encoder = objective.encoder(tokenizer, program.policy.model.arch, part == "train") if objective.encoder else None
    members: list[Loaded | Stream] = []
    for index, source in enumerate(sources):
        options = EncodeOptions(
            paired=objective.sequences == 2,
            max_length=data.max_length,
            train_on=data.train_on,
            chat_template=data.chat_template,
            columns=source.columns,
            joined=objective.joins_documents,
            keep=data.keep,
            origins=objective.origins,
            answer_tokens=answer_tokens,
            encoder=encoder,
            tokenize=data.tokenize or None,
            scored=objective.trains_scores,
            ignored=tuple(data.ignore_columns.split(",")),
            for_rewards=reward_columns(config) if objective.rewarded else (),
            template_kwargs=plain(data.chat_template_kwargs),
            date=record.date,
            keeps_rows=record.is_first_version(source.key),
        )
        seed = (config.seed, index) if data.shuffle and part == "train" else None
        records = source.load(data.stream_bytes)
        if program.precomputes and (records is None or len(sources) > 1):
            cause = "is part of a mixture" if len(sources) > 1 else "is larger than data.stream_bytes, and so streamed"
            raise UserError(
                f"objective.precompute_reference keeps a score for every example of one loaded source, but {source.key}"
                f" {cause}. Turn it off{'' if len(sources) > 1 else ', or raise data.stream_bytes'}."
            )
        if records is None:
            stream = Stream(source, tokenizer, options, seed, data.shuffle_tokens)
            corpus, name = stream.head(), f"{source.key} is streamed. At its start"
            members.append(stream)
        else:
            corpus, name = make_corpus(source, records, tokenizer, options), source.key
            members.append(Loaded(source, corpus, seed))
        _check_ids(source.key, corpus.examples, program)
        summary = describe(corpus, tokenizer)
        log.info("%s: %s", name, summary if part == "train" else summary.partition("\n")[0])
    return Mixture(members, uses_all=part == "eval")


def _with_rows_after_split(sources: list[Source]) -> list[Source]:
    """Refuses a data.eval_share that leaves nothing on one side. A mixture's small source may have nothing held out."""
    empty = [source for source in sources if next(source.records(), None) is None]
    if sources[0].held_out and len(empty) < len(sources):
        return [source for source in sources if source not in empty]
    for source in empty:
        if next(dataclasses.replace(source, eval_share=0).records(), None):  # else the source itself is empty
            raise UserError(
                f"data.eval_share={source.eval_share} holds out {'none' if source.held_out else 'all'} of the rows of"
                f" {source.source}. Change the share, or give data.eval. Without data.separator, a text file is a row."
            )
    return sources


def _check_ids(key: str, examples: Sequence[Example], program: Program) -> None:
    largest = max(int(sequence.tokens.max(initial=0)) for example in examples for sequence in example)
    check_largest_id(key, largest, program)


def check_largest_id(key: str, largest: int, program: Program) -> None:
    """Refuses a token id that the policy or the reference has no embedding for."""
    for scorer in filter(None, (program.policy, program.reference)):
        if largest >= (size := scorer.model.arch.vocab_size + scorer.model.arch.vision_codes):
            raise UserError(
                f"{key} has the token id {largest}, but the model has only {size} ids. Check tokenizer.source."
            )
