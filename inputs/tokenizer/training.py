"""Trains a SentencePiece tokenizer that can encode any text without loss, and is the same on every host."""

import collections
import io
import re
from collections.abc import Iterable

import sentencepiece

from ...errors import UserError
from .tokenizer import Tokenizer

_RESERVED_PIECES = 3 + 256  # <unk>, <s>, </s> and the bytes
_MIN_VOCAB_SIZE = 300
_SENTENCE_CHARACTERS = 1000  # the trainer skips a sentence of more than 4,192 bytes
_RESERVED_CHARACTERS = "▁▅"  # SentencePiece's own marks for a space and an unknown character


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Returns a BPE tokenizer with byte fallback and no normalisation. Little text gives fewer ids than asked for."""
    if vocab_size < _MIN_VOCAB_SIZE:
        raise UserError(
            f"tokenizer.train_vocab must be at least {_MIN_VOCAB_SIZE}, not {vocab_size}: "
            f"bytes and special tokens alone take {_RESERVED_PIECES} pieces."
        )
    sentences = _sentences(list(texts), alphabet_size=(vocab_size - _RESERVED_PIECES) // 2)
    if not any(sentence.strip() for sentence in sentences):
        raise UserError("tokenizer.train_vocab: data.train has no text to train a tokenizer on.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,  # it would come back as a space after each special token
            allow_whitespace_only_pieces=True,
            split_digits=True,
            num_threads=1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"tokenizer.train_vocab: SentencePiece cannot train on data.train: {error}") from error
    return Tokenizer.from_sentencepiece(model.getvalue(), "the trained tokenizer")


def _sentences(texts: list[str], alphabet_size: int) -> list[str]:
    """Returns the short stretches of the texts that have only the `alphabet_size` commonest characters.

    Other characters are left to byte fallback, so that a language such as Chinese has room for merges in the
    vocabulary.
    """
    counts: collections.Counter[str] = collections.Counter()
    for text in texts:
        counts.update(text)
    usable = [character for character, _ in counts.most_common() if character.isprintable()]
    alphabet = "".join(character for character in usable if character not in _RESERVED_CHARACTERS)[:alphabet_size]
    sentence_pattern = re.compile(f"[ {re.escape(alphabet)}]{{1,{_SENTENCE_CHARACTERS}}}")
    return [sentence for text in texts for sentence in sentence_pattern.findall(text)]
