"""Converts a SentencePiece `.model` file for the `tokenizers` library, which is also what transformers runs."""

import logging
import re
from typing import Any

import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from ...errors import UserError

_Proto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_SentencePiece = _Proto.SentencePiece
_GUARD = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use
_LOSING_SCORE = -1e4  # a unigram score that loses to any other spelling
# A hard text, on which the conversion is compared with SentencePiece itself.
_PROBE = " The  café,\r\n\tnai\u0308ve ﬁ 空 🙂\n\n12 "


def read_model(data: bytes, name: str, prefix: str = "") -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Returns the tokenizer in a `.model` file, and its special tokens under transformers' names.

    `name` is for messages. `prefix` replaces the model's own rule for a space before a text with that of transformers:
    "never", "first" or "always".
    """
    try:
        proto = _Proto.FromString(data)
        processor = sentencepiece.SentencePieceProcessor(model_proto=data) if proto.pieces else None
    except (DecodeError, RuntimeError, ValueError):
        processor = None
    if processor is None:
        raise UserError(f"{name} is not a SentencePiece model. If it is tiktoken's, use the model's tokenizer.json.")
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.UNIGRAM, trainer.BPE) or trainer.treat_whitespace_as_suffix:
        raise UserError(f"{name}: only unigram and BPE models that put the space before a word are supported.")

    user_defined = [piece.piece for piece in proto.pieces if piece.type == _SentencePiece.USER_DEFINED]
    if trainer.model_type == trainer.BPE:
        backend = tokenizers.Tokenizer(_bpe(proto, processor.unk_id(), ignore_merges=bool(user_defined)))
    else:
        plain = (_SentencePiece.NORMAL, _SentencePiece.USER_DEFINED)  # text never matches the others
        scores = [(piece.piece, piece.score if piece.type in plain else _LOSING_SCORE) for piece in proto.pieces]
        backend = tokenizers.Tokenizer(models.Unigram(scores, processor.unk_id(), trainer.byte_fallback))
    backend.normalizer = normalizers.Sequence(_normalizers(spec))
    backend.pre_tokenizer = pre_tokenizers.Sequence(_pre_tokenizers(proto, user_defined))
    backend.decoder = piece_decoder(strips_space=spec.add_dummy_prefix)
    special = [piece.piece for piece in proto.pieces if piece.type in (_SentencePiece.CONTROL, _SentencePiece.UNKNOWN)]
    backend.add_special_tokens([tokenizers.AddedToken(piece, normalized=False, special=True) for piece in special])

    for text in (_PROBE, *(f"a{piece}b" for piece in user_defined)):
        if backend.encode(text).ids != processor.encode(text):
            logging.getLogger(__name__).warning("%s: the ids of %r differ from SentencePiece's own.", name, text)
            break
    if prefix and spec.add_dummy_prefix:
        spec.add_dummy_prefix = False
        backend.normalizer = normalizers.Sequence(_normalizers(spec))
        space = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([space, *_pre_tokenizers(proto, user_defined)])
        backend.decoder = piece_decoder(strips_space=prefix != "never")
    ids = {"bos": processor.bos_id(), "eos": processor.eos_id(), "pad": processor.pad_id(), "unk": processor.unk_id()}
    return backend, {f"{role}_token": processor.id_to_piece(index) for role, index in ids.items() if index >= 0}


def piece_decoder(strips_space: bool) -> decoders.Decoder:
    """Returns the decoder of SentencePiece's pieces. `strips_space` removes the one that was put before the text."""
    strip = [decoders.Strip(" ", left=1)] if strips_space else []
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])


def _bpe(proto: Any, unknown: int, ignore_merges: bool) -> models.BPE:
    """Returns the BPE model. SentencePiece stores no merges, so they are derived from its rule.

    That rule is to join whichever two neighbours make the piece with the best score.
    """
    vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    ranked = sorted(
        (piece for piece in proto.pieces if piece.type == _SentencePiece.NORMAL), key=lambda piece: -piece.score
    )
    known = {piece.piece for piece in ranked}
    halves = ((piece.piece[:cut], piece.piece[cut:]) for piece in ranked for cut in range(len(piece.piece) - 1, 0, -1))
    return models.BPE(
        vocabulary,
        [(left, right) for left, right in halves if left in known and right in known],
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=ignore_merges,  # no merge leads to a user-defined piece
    )


def _normalizers(spec: Any) -> list[normalizers.Normalizer]:
    """Returns the steps that normalise a text as the model's `normalizer_spec` says."""
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap and "nfkc" in spec.name:
        # `Precompiled` drops the rest of a short grapheme whose start it maps, and composes no long one. So guards
        # make it map single characters, and NFC composes. Those that stay keep NFC from reordering vowel marks.
        steps += [
            normalizers.Replace(Regex("(?<=[^\n])(?=[\\p{M}\u200c\u200d\uff9e\uff9f])|(?<=\r)(?=\n)"), _GUARD),
            normalizers.Precompiled(spec.precompiled_charsmap),
            normalizers.Replace(Regex(f"(?<!\\p{{Mn}}){_GUARD}|{_GUARD}(?=[\u0300-\u036f])"), ""),
            normalizers.NFC(),
            normalizers.Replace(_GUARD, ""),
        ]
    elif spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +|[ ▁]+\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    return [*steps, normalizers.Replace(" ", "▁")]


def _pre_tokenizers(proto: Any, user_defined: list[str]) -> list[pre_tokenizers.PreTokenizer]:
    """Returns the steps that split a text before the model sees it.

    User-defined pieces are split off, so that they are never cut or joined. Splitting into words changes no id, and
    makes long texts quick.
    """
    patterns = [re.escape(piece) for piece in sorted(user_defined, key=len, reverse=True)]
    splits: list[Any] = [pre_tokenizers.Split(Regex("|".join(patterns)), "isolated")] if user_defined else []
    if not any("▁" in piece.piece.lstrip("▁") for piece in proto.pieces):
        splits.append(pre_tokenizers.Split(Regex("▁+[^▁]*"), "isolated"))
    spans_the_cut = any("<0" in piece.piece for piece in proto.pieces if piece.type != _SentencePiece.BYTE)
    if proto.trainer_spec.byte_fallback and not spans_the_cut:
        # The text "<0x41>" is not the byte of that name.
        splits.append(pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    return splits
