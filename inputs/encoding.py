"""From a data source to tokenized examples. Ids and trained tokens follow TRL's SFTTrainer and DPOTrainer."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import UserError, check_choice, suggest
from .chat import Span, common_length
from .cutting import Counts, Place, Tokenized, fit, join
from .examples import Example, Origin, Sequence
from .records import Cursor, Piece, Record, size_of
from .rows import Row, Turns, check_columns, parse_prompt, parse_row
from .sources import Source
from .token_rows import ID_COLUMNS, parse_ids, parse_prompt_ids
from .tokenizer import Tokenizer

_TRAIN_ON = ("assistant", "all")
_ROWS_PER_CALL = 256  # enough to keep the tokenizer's threads busy; its results take about 100 bytes a token
_BYTES_PER_CALL = 2**19


@dataclasses.dataclass(frozen=True)
class EncodeOptions:
    paired: bool  # two sequences an example, chosen and rejected
    max_length: int
    train_on: str = "assistant"  # or "all"; a pair always trains its answers only
    chat_template: bool = True  # False leaves plain-string prompts untemplated
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # our name -> the file's name
    joined: bool = False  # every row is a document; they are joined and cut into full rows
    keep: str = "start"  # or "end", of a sequence that is too long
    origins: bool = False  # each sequence keeps its row
    # Above 0, rows end where an answer of this many tokens would begin, with one token that stands in for it.
    answer_tokens: int = 0
    encoder: Callable[[Record], Example] | None = None  # for rows that are not text
    tokenize: Callable[[dict[str, Any], Tokenizer], Any] | None = None  # the user's, from a row to a row of ids

    def __post_init__(self) -> None:
        if self.train_on not in _TRAIN_ON:
            hint = suggest(self.train_on, _TRAIN_ON)
            raise UserError(f"data.train_on must be assistant or all, not {self.train_on!r}.{hint}")
        if self.max_length < 2:
            raise UserError(f"data.max_length must be at least 2, not {self.max_length}.")
        check_choice("data.keep", self.keep, ("start", "end"))
        check_columns(self.columns)


@dataclasses.dataclass
class Corpus(Counts):
    examples: list[Example] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Rendered:
    """A row as text. The trained part is what follows `prompt`, or what `spans` cover; with neither, everything."""

    texts: list[str]
    templated: bool
    prompt: str | None = None
    spans: list[Span] | None = None
    tagged: bool = False  # the spans come from {% generation %}


def make_corpus(source: Source, records: list[Record], tokenizer: Tokenizer, options: EncodeOptions) -> Corpus:
    corpus = Corpus()
    corpus.examples += (each for _, each in encode(((None, each) for each in records), tokenizer, options, corpus))
    if not corpus.examples:
        raise nothing_left(source, corpus)
    return corpus


def nothing_left(source: Source, counts: Counts) -> UserError:
    if not counts.rows:
        return UserError(
            f"{source.key}: {source.source} has no rows{' that pass its filter' if source.filter else ''}."
        )
    return UserError(f"{source.key}: no example remains of {source.source}. Rows dropped: {counts.reasons()}.")


def encode(
    records: Iterable[tuple[Cursor, Record]],
    tokenizer: Tokenizer,
    options: EncodeOptions,
    counts: Counts,
    skip: int = 0,
) -> Iterator[tuple[Place, Example]]:
    """The examples, each with the place where it begins. They leave out the first record's first `skip` tokens."""
    rows = (row for batch in _batches(records) for row in _encode_batch(batch, tokenizer, options))
    if options.joined:
        return join(rows, options.max_length, counts, skip)
    bos = tokenizer.bos_id if tokenizer.encode("")[:1] == [tokenizer.bos_id] else None
    return fit(rows, options.max_length, options.keep, bos, counts, skip)


def describe(corpus: Corpus, tokenizer: Tokenizer) -> str:
    """The counts, and the first example with its trained spans marked."""
    dropped = sum(corpus.dropped.values())
    sequences = [sequence for example in corpus.examples for sequence in example]
    tokens = sum(len(sequence.tokens) for sequence in sequences)
    trained = sum(np.count_nonzero(sequence.trained) for sequence in sequences)
    lines = [
        f"Rows: {corpus.rows:,} read, {corpus.rows - dropped:,} kept, {corpus.cut:,} cut, {dropped:,} dropped"
        + (f" ({corpus.reasons()})" if dropped else ""),
        f"Examples: {len(corpus.examples):,}, with {tokens:,} tokens, {trained:,} of them trained",
    ]
    for example in corpus.examples[:1]:
        if example[0].origin and example[0].origin.prompt is not None:
            prompt = Sequence(example[0].tokens[:-1], example[0].trained[:-1])
            return "\n".join([lines[0], "First prompt:", _marked(prompt, tokenizer)])
        names = ("chosen", "rejected") if len(example) == 2 else ("text",)
        for name, sequence in zip(names, example, strict=True):
            lines += [f"First example, {name} (⟦trained⟧):", _marked(sequence, tokenizer)]
    return "\n".join(lines)


def _batches(records: Iterable[tuple[Cursor, Record]]) -> Iterator[list[tuple[Cursor, Record]]]:
    batch, size = [], 0
    for cursor, record in records:
        batch.append((cursor, record))
        size += size_of(record.values)
        if len(batch) == _ROWS_PER_CALL or size >= _BYTES_PER_CALL:
            yield batch
            batch, size = [], 0
    yield batch


def _encode_batch(batch: list[tuple[Cursor, Record]], tokenizer: Tokenizer, options: EncodeOptions) -> list[Tokenized]:
    if options.tokenize:
        batch = [(cursor, _with_own_ids(record, tokenizer, options.tokenize)) for cursor, record in batch]
        options = dataclasses.replace(options, columns={})
    if encoder := options.encoder or (options.answer_tokens and functools.partial(_encode_prompt, tokenizer, options)):
        return [Tokenized(encoder(record), cursor) for cursor, record in batch]
    rendered = [_render(record, tokenizer, options) for _, record in batch]
    rows = iter(_tokenize([each for each in rendered if isinstance(each, _Rendered)], tokenizer))
    pieces = iter(_tokenize_pieces([each for each in rendered if isinstance(each, Record)], tokenizer))
    examples = (
        each if isinstance(each, tuple) else next(pieces if isinstance(each, Record) else rows) for each in rendered
    )
    tokenized = []
    for example, (cursor, record) in zip(examples, batch, strict=True):
        if options.origins:
            example = tuple(dataclasses.replace(each, origin=Origin(record.where, record.values)) for each in example)
        tokenized.append(Tokenized(example, cursor, record.piece))
    return tokenized


def _with_own_ids(record: Record, tokenizer: Tokenizer, tokenize: Callable[..., Any]) -> Record:
    if record.piece not in (None, Piece()):
        raise UserError(f"{record.where}: data.tokenize takes rows, and this is one long text. Set data.separator.")
    try:
        ids = tokenize(record.values, tokenizer)
    except Exception as error:  # the user's own code
        raise UserError(f"{record.where}: data.tokenize raised {type(error).__name__}: {error}") from error
    if not isinstance(ids, Mapping) or not ids.keys() & {"input_ids", "prompt_ids", "chosen_ids"}:
        wanted = "a dict with input_ids, or with prompt_ids, chosen_ids and rejected_ids"
        raise UserError(f"{record.where}: data.tokenize must return {wanted}, not {str(ids)[:60]}.")
    others = {name: each for name, each in record.values.items() if name.strip().lower() not in ID_COLUMNS}
    return Record(record.where, {**others, **ids})


def _encode_prompt(tokenizer: Tokenizer, options: EncodeOptions, record: Record) -> Example:
    columns = {} if record.plain else options.columns
    with _naming(record):
        if (ids := parse_prompt_ids(record.values, columns)) is not None:
            prompt: Turns = tokenizer.decode(ids)
        else:
            row = parse_prompt(record.values, options.chat_template and tokenizer.chat_template is not None, columns)
            text = prompt = row.prompt
            if not isinstance(text, str):
                text = tokenizer.template(row.tools, row.template_kwargs).render(text, add_generation_prompt=True)
            text.encode()
            ids = tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        if not ids:
            raise UserError("the prompt is empty.")
    if options.keep == "end":
        ids = ids[-max(options.max_length - options.answer_tokens, options.max_length // 2) :]
    trained = np.arange(len(ids) + 1) == len(ids)
    return (Sequence(np.array([*ids, 0], np.int32), trained, origin=Origin(record.where, record.values, prompt)),)


@contextlib.contextmanager
def _naming(record: Record) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        raise UserError(f"{record.where}: {error.object[error.start]!a} is half of a character. Remove it.") from error
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from error


def _render(record: Record, tokenizer: Tokenizer, options: EncodeOptions) -> _Rendered | Record | Example:
    """A part of a text file stays as it is, and a row of ids is an example already."""
    if record.piece not in (None, Piece()) and not options.paired:
        return record
    templated = options.chat_template and tokenizer.chat_template is not None
    train_all = options.joined or (options.train_on == "all" and not options.paired)
    columns = {} if record.plain else options.columns
    with _naming(record):
        if example := parse_ids(record.values, options.paired, train_all and not options.joined, columns):
            return example
        rendered = _render_row(parse_row(record.values, options.paired, templated, columns), tokenizer, train_all)
        for text in rendered.texts:
            text.encode()  # JSON can hold half a surrogate pair, on which the tokenizer fails without saying where
    return rendered


def _render_row(row: Row, tokenizer: Tokenizer, train_all: bool) -> _Rendered:
    if isinstance(row.prompt, str):
        eos = _eos(tokenizer)
        prompt, answers = (row.prompt, row.answers) if row.answers else ("", (row.prompt,))
        texts = [prompt + answer.removesuffix(eos) + eos for answer in answers]
        return _Rendered(texts, templated=False, prompt=prompt if row.answers and not train_all else None)

    template, messages = tokenizer.template(row.tools, row.template_kwargs), row.prompt
    texts = [template.render(messages + answer) for answer in row.answers or ([],)]
    if train_all:
        return _Rendered(texts, templated=True)
    if row.answers:
        prompt = template.render(messages, add_generation_prompt=True)
        if not texts[0].startswith(prompt):
            _warn_of_changed_prompt()
        return _Rendered(texts, templated=True, prompt=prompt)
    if template.has_generation_tags:
        return _Rendered(texts, templated=True, spans=template.tagged_spans(messages, texts[0]), tagged=True)
    spans = template.assistant_spans(messages, texts[0])
    if len(spans) == 1 and spans[0][1] == len(texts[0]):  # the same tokens as in the prompt/completion form
        return _Rendered(texts, templated=True, prompt=texts[0][: spans[0][0]])
    return _Rendered(texts, templated=True, spans=spans)


def _eos(tokenizer: Tokenizer) -> str:
    if (eos := tokenizer.special_tokens.get("eos_token")) is None:
        raise UserError("plain text must end in EOS, but tokenizer_config.json names no eos_token.")
    return eos


@functools.cache
def _warn_of_changed_prompt() -> None:
    logging.getLogger(__name__).warning(
        "The chat template writes a prompt differently once an answer follows it. "
        "Training starts where the two first differ: check the marked example."
    )


def _tokenize(rows: list[_Rendered], tokenizer: Tokenizer) -> list[Example]:
    def encode(templated: bool) -> Iterator[list[int]]:
        selected = [row for row in rows if row.templated == templated and row.spans is None]
        texts = [text for row in selected for text in (*row.texts, row.prompt) if text is not None]
        return iter(tokenizer.encode_batch(texts, add_special_tokens=not templated))  # a template writes its own BOS

    ids = {templated: encode(templated) for templated in (False, True)}
    with_offsets = iter(tokenizer.encode_with_offsets([row.texts[0] for row in rows if row.spans is not None]))
    examples: list[Example] = []
    for row in rows:
        if row.spans is not None:
            tokens, offsets = next(with_offsets)
            examples.append((_sequence(tokens, _covered(offsets, row.spans, row.tagged)),))
            continue
        wholes = [next(ids[row.templated]) for _ in row.texts]
        prompt = [] if row.prompt is None else next(ids[row.templated])
        # A token may merge across the boundary, so the answers start where either one's ids leave the prompt's.
        start = min(common_length(prompt, whole) for whole in wholes)
        examples.append(tuple(_sequence(whole, np.arange(len(whole)) >= start) for whole in wholes))
    return examples


def _tokenize_pieces(records: list[Record], tokenizer: Tokenizer) -> Iterator[Example]:
    """Each is tokenized after the text before it, since some tokenizers put a space at the start of any text."""
    eos, parts = _eos(tokenizer), [(record.piece or Piece(), record.values["text"]) for record in records]
    texts = [piece.before + (text.removesuffix(eos) + eos if piece.ends else text) for piece, text in parts]
    for (piece, text), ids in zip(parts, tokenizer.encode_batch(texts, add_special_tokens=False), strict=True):
        if piece.before:
            ids = ids[common_length(tokenizer.encode(piece.before, add_special_tokens=False), ids) :]
        elif (opening := tokenizer.encode(text[:64])[:1]) == [tokenizer.bos_id] != ids[:1]:
            ids = opening + ids
        yield (Sequence(np.asarray(ids, np.int32), np.ones(len(ids), bool)),)


def _sequence(tokens: list[int] | np.ndarray, trained: np.ndarray) -> Sequence:
    trained[:1] = False  # nothing comes before the first token to predict it from
    return Sequence(np.asarray(tokens, np.int32), trained)


def _covered(offsets: list[Span], spans: list[Span], tagged: bool) -> np.ndarray:
    """Tokens that overlap a tagged span, or that end in an inferred one, which may stop inside the next header."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    covered = np.zeros(len(offsets), bool)
    for start, end in spans:
        covered |= (ends > start) & (starts < end if tagged else ends <= end)
    return covered


def _marked(sequence: Sequence, tokenizer: Tokenizer) -> str:
    pieces = []
    for trained, run in itertools.groupby(zip(sequence.tokens, sequence.trained, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode(token for token, _ in run)
        text = text if len(text) <= 500 else f"{text[:240]} […] {text[-240:]}"
        pieces.append(f"⟦{text}⟧" if trained else text)
    return "".join(pieces)
