"""From a data source to tokenized examples. Conversations go through the codec, and plain text is read as it is."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import UserError, check_choice, suggest
from .columns import check_columns
from .conversations.codec import Codec, Conversation, codec_for, stop_ids
from .conversations.control_tokens import check_unicode
from .conversations.messages import is_trained
from .conversations.turns import Turn
from .cutting import Counts, Place, Tokenized, fit, join
from .examples import Example, Origin, TokenSequence
from .readers.records import Cursor, Piece, Record, errors_at, size_of
from .rows import Row, Turns, parse_prompt, parse_row
from .sources import DataSource
from .token_rows import ID_COLUMNS, parse_ids, parse_prompt_ids
from .tokenizer.chat_template import common_length
from .tokenizer.tokenizer import Tokenizer
from .trees import SplitTurn, branches, grow_tree, segments_of, split_turns

_TRAIN_ON = ("assistant", "all")
_ROWS_PER_CALL = 256  # enough to keep the tokenizer's threads busy; its results take about 100 bytes a token
_BYTES_PER_CALL = 2**19
_SHOWN_BRANCHES = 4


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
    scored: bool = False  # a reward model reads each sequence whole, as one path and uncut
    ignored: tuple[str, ...] = ()  # columns that are left out, whatever they hold
    for_rewards: tuple[str, ...] = ()  # columns that a reward reads, and that a prompt therefore need not use
    template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a row's own win
    keeps_rows: bool = False  # blank answers, equal pairs and long scored pairs stay, for a run that began so
    date: str = dataclasses.field(default="", repr=False)  # that a template takes for today; no count depends on it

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
class _Plain:
    """A row of plain text. The trained part is what follows `prompt`, or without one, everything."""

    texts: list[str]
    prompt: str | None


@dataclasses.dataclass(frozen=True)
class _Chat:
    """A row that has gone through the chat template."""

    sequences: list[list[SplitTurn]]
    trains_all: bool
    trains_trailing: bool


@dataclasses.dataclass(frozen=True)
class _Read:
    """A record on its way to an example. A part of a text file stays a record, and a row of ids is an example."""

    content: _Plain | _Chat | Record | Example
    left_out: tuple[str, ...] = ()
    dropped: str | None = None


def make_corpus(source: DataSource, records: list[Record], tokenizer: Tokenizer, options: EncodeOptions) -> Corpus:
    corpus = Corpus()
    corpus.examples += (each for _, each in encode(((None, each) for each in records), tokenizer, options, corpus))
    if not corpus.examples:
        raise nothing_left(source, corpus)
    return corpus


def nothing_left(source: DataSource, counts: Counts) -> UserError:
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
    keep = None if options.scored and not options.keeps_rows else options.keep
    return fit(rows, options.max_length, keep, bos, counts, skip)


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
    if corpus.left_out:
        lines[0] += f". {corpus.columns_left_out()}"
    for example in corpus.examples[:1]:
        if example[0].origin and example[0].origin.prompt is not None:
            prompt = TokenSequence(example[0].tokens[:-1], example[0].trained[:-1])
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
    rows = [_read(record, tokenizer, options) for _, record in batch]
    tokenizers: dict[type, Callable[..., Iterator[Example]]] = {
        _Plain: _tokenize_plain,
        _Chat: _tokenize_chats,
        Record: _tokenize_pieces,
    }
    examples = {
        kind: tokenize([row.content for row in rows if isinstance(row.content, kind)], tokenizer)
        for kind, tokenize in tokenizers.items()
    }
    tokenized = []
    for row, (cursor, record) in zip(rows, batch, strict=True):
        example = row.content if isinstance(row.content, tuple) else next(examples[type(row.content)])
        if options.origins:
            example = tuple(dataclasses.replace(each, origin=Origin(record.where, record.values)) for each in example)
        left_out = tuple(name for name in row.left_out if not (options.scored and name == "margin"))
        tokenized.append(Tokenized(example, cursor, record.piece, left_out, row.dropped))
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
    with errors_at(record.where):
        if (ids := parse_prompt_ids(record.values, columns)) is not None:
            prompt: Turns = tokenizer.decode(ids)
        else:
            templated = options.chat_template and tokenizer.chat_template is not None
            row = parse_prompt(record.values, templated, columns, options.ignored, options.for_rewards)
            prompt = row.prompt
            if isinstance(prompt, str):
                check_unicode(prompt)
                ids = tokenizer.encode(prompt)
            else:
                codec = codec_for(tokenizer)
                ids = codec.encode(codec.prompt(_conversation(row, [], options)))
        if not ids:
            raise UserError("the prompt is empty.")
    if options.keep == "end":
        ids = ids[-max(options.max_length - options.answer_tokens, options.max_length // 2) :]
    trained = np.arange(len(ids) + 1) == len(ids)
    return (TokenSequence(np.array([*ids, 0], np.int32), trained, origin=Origin(record.where, record.values, prompt)),)


def _read(record: Record, tokenizer: Tokenizer, options: EncodeOptions) -> _Read:
    if record.piece not in (None, Piece()) and not options.paired:
        return _Read(record)
    templated = options.chat_template and tokenizer.chat_template is not None
    train_all = options.joined or (options.train_on == "all" and not options.paired)
    columns = {} if record.plain else options.columns
    with errors_at(record.where):
        if example := parse_ids(record.values, options.paired, train_all and not options.joined, columns):
            return _Read(example)
        row = parse_row(record.values, options.paired, templated, columns, options.ignored)
        if (reason := row.reason_to_drop) and not (options.keeps_rows and row.prompt != []):
            return _Read((), row.left_out, reason)
        if isinstance(row.prompt, str):
            return _Read(_write_plain(row.prompt, row.answers, _eos(tokenizer), train_all), row.left_out)
        return _Read(_write_chat(row, codec_for(tokenizer), options, train_all), row.left_out)


def _write_plain(prompt: str, answers: tuple[str, ...], eos: str, train_all: bool) -> _Plain:
    texts = [prompt + answer.removesuffix(eos) + eos for answer in answers] or [prompt.removesuffix(eos) + eos]
    for text in texts:
        check_unicode(text)
    return _Plain(texts, prompt if answers and not train_all else None)


def _write_chat(row: Row, codec: Codec, options: EncodeOptions, train_all: bool) -> _Chat:
    first = len(row.prompt) if row.answers else 0  # the message from which on the assistant's turns are trained
    sequences = []
    for answer in row.answers or ([],):
        conversation = _conversation(row, answer, options)
        turns: Iterable[Turn]
        if options.joined:
            turns = [Turn("", codec.whole(conversation, first))]
        elif options.scored:
            text, prompt = codec.whole(conversation, first), codec.prompt(_conversation(row, [], options))
            common = common_length(text, prompt)
            turns = [Turn(text[:common], text[common:], merges=True)]
        else:
            turns = _with_closing_messages(codec.turns(conversation, first), conversation, codec, train_all)
        sequences.append(split_turns(turns, codec.tokens))
        for segment in segments_of(sequences[-1]):
            check_unicode(segment)
    # As in TRL, a template's {% generation %} tags apply to conversations, and a completion is trained to its end.
    return _Chat(sequences, train_all, trains_trailing=bool(row.answers) or codec.trains_trailing(conversation))


def _with_closing_messages(
    turns: Iterable[Turn], conversation: Conversation, codec: Codec, train_all: bool
) -> Iterator[Turn]:
    """Yields the turns, and then any messages after the last as a turn without an answer."""
    last = None
    for last in turns:
        yield last
    if not is_trained(conversation.messages[-1]):
        text = codec.whole(conversation, first=len(conversation.messages))
        if train_all or (last and text.startswith(last.context + last.answer)):
            yield Turn(text, "")


def _conversation(row: Row, answer: list[Any], options: EncodeOptions) -> Conversation:
    assert isinstance(row.prompt, list)
    variables = {**options.template_kwargs, **(row.template_kwargs or {})}
    messages = [{"weight": 1} | each for each in row.prompt + answer] if options.keeps_rows else row.prompt + answer
    return Conversation(messages, row.tools, variables, options.date)


def _eos(tokenizer: Tokenizer) -> str:
    if (eos := tokenizer.special_tokens.get("eos_token")) is None:
        raise UserError("plain text must end in EOS, but tokenizer_config.json names no eos_token.")
    return eos


def _tokenize_plain(rows: list[_Plain], tokenizer: Tokenizer) -> Iterator[Example]:
    ids = iter(tokenizer.encode_batch([text for row in rows for text in (*row.texts, row.prompt) if text is not None]))
    for row in rows:
        wholes = [next(ids) for _ in row.texts]
        prompt = [] if row.prompt is None else next(ids)
        # A token may merge across the boundary, so the answers start where either one's ids leave the prompt's.
        start = max(min(common_length(prompt, whole) for whole in wholes), 1)  # nothing predicts the first token
        yield tuple(TokenSequence(np.asarray(whole, np.int32), np.arange(len(whole)) >= start) for whole in wholes)


def _tokenize_chats(rows: list[_Chat], tokenizer: Tokenizer) -> Iterator[Example]:
    tokens, stops = codec_for(tokenizer).tokens, set(stop_ids(tokenizer))
    ids = tokens.encode(segment for row in rows for turns in row.sequences for segment in segments_of(turns))
    for row in rows:
        trees = [grow_tree(turns, ids, tokens, stops, row.trains_trailing) for turns in row.sequences]
        starts = [int(tree.trained.argmax()) for tree in trees if len(tree.tokens)]
        for tree in trees:
            if row.trains_all:
                tree.trained[1:] = True
            elif any(turn.merges for turns in row.sequences for turn in turns[:1]):  # a pair's answers start together
                tree.trained[max(min(starts), 1) : tree.trained.argmax()] = True
        yield tuple(trees)


def _tokenize_pieces(records: list[Record], tokenizer: Tokenizer) -> Iterator[Example]:
    """Each is tokenized after the text before it, since some tokenizers put a space at the start of any text."""
    eos, parts = _eos(tokenizer), [(record.piece or Piece(), record.values["text"]) for record in records]
    texts = [piece.before + (text.removesuffix(eos) + eos if piece.ends else text) for piece, text in parts]
    for (piece, text), ids in zip(parts, tokenizer.encode_batch(texts, add_special_tokens=False), strict=True):
        if piece.before:
            ids = ids[common_length(tokenizer.encode(piece.before, add_special_tokens=False), ids) :]
        elif (opening := tokenizer.encode(text[:64])[:1]) == [tokenizer.bos_id] != ids[:1]:
            ids = opening + ids
        yield (TokenSequence(np.asarray(ids, np.int32), np.ones(len(ids), bool)),)


def _marked(sequence: TokenSequence, tokenizer: Tokenizer) -> str:
    pieces = []
    for start, stop in itertools.islice(branches(sequence), _SHOWN_BRANCHES):
        if start and sequence.positions is not None:
            pieces.append(f"\n⟨Later turns go on from token {sequence.positions[start]} with:⟩\n")
        pairs = zip(sequence.tokens[start:stop], sequence.trained[start:stop], strict=True)
        for trained, run in itertools.groupby(pairs, lambda pair: pair[1]):
            text = tokenizer.decode(token for token, _ in run)
            text = text if len(text) <= 500 else f"{text[:240]} […] {text[-240:]}"
            pieces.append(f"⟦{text}⟧" if trained else text)
    return "".join(pieces)
