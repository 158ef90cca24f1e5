"""A SentencePiece `.model` file, restated for the `tokenizers` library, which is also what transformers runs."""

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
_Piece = _Proto.SentencePiece
_GUARD = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use
_NEVER = -1e4  # a unigram score that loses to any other spelling
_PROBE = " The  café,\r\n\tnai\u0308ve ﬁ 空 🙂\n\n12 "


def read_model(data: bytes, name: str, prefix: str = "") -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens under transformers' names. `name` is for messages.

    `prefix` replaces the model's own rule for a space before a text with transformers': "never", "first" or "always".
    """
    try:
        proto = _Proto.FromString(data)
        library = sentencepiece.SentencePieceProcessor(model_proto=data) if proto.pieces else None
    except (DecodeError, RuntimeError, ValueError):
        library = None
    if library is None:
        raise UserError(f"{name} is not a SentencePiece model. If it is tiktoken's, use the model's tokenizer.json.")
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.UNIGRAM, trainer.BPE) or trainer.treat_whitespace_as_suffix:
        raise UserError(f"{name}: only unigram and BPE models that put the space before a word are supported.")

    whole = [piece.piece for piece in proto.pieces if piece.type == _Piece.USER_DEFINED]
    if trainer.model_type == trainer.BPE:
        backend = tokenizers.Tokenizer(_bpe(proto, library.unk_id(), ignore_merges=bool(whole)))
    else:
        plain = (_Piece.NORMAL, _Piece.USER_DEFINED)  # text never matches the others
        scores = [(piece.piece, piece.score if piece.type in plain else _NEVER) for piece in proto.pieces]
        backend = tokenizers.Tokenizer(models.Unigram(scores, library.unk_id(), trainer.byte_fallback))
    backend.normalizer = normalizers.Sequence(_normalizers(spec))
    backend.pre_tokenizer = pre_tokenizers.Sequence(_splits(proto, whole))
    backend.decoder = piece_decoder(strips_space=spec.add_dummy_prefix)
    special = [piece.piece for piece in proto.pieces if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN)]
    backend.add_special_tokens([tokenizers.AddedToken(piece, normalized=False, special=True) for piece in special])

    for text in (_PROBE, *(f"a{piece}b" for piece in whole)):
        if backend.encode(text).ids != library.encode(text):
            logging.getLogger(__name__).warning("%s: the ids of %r differ from SentencePiece's own.", name, text)
            break
    if prefix and spec.add_dummy_prefix:
        spec.add_dummy_prefix = False
        backend.normalizer = normalizers.Sequence(_normalizers(spec))
        space = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([space, *_splits(proto, whole)])
        backend.decoder = piece_decoder(strips_space=prefix != "never")
    ids = {"bos": library.bos_id(), "eos": library.eos_id(), "pad": library.pad_id(), "unk": library.unk_id()}
    return backend, {f"{role}_token": library.id_to_piece(index) for role, index in ids.items() if index >= 0}


def piece_decoder(strips_space: bool) -> decoders.Decoder:
    """Returns the decoder of SentencePiece's pieces. `strips_space` removes the one that was put before the text."""
    strip = [decoders.Strip(" ", left=1)] if strips_space else []
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])


def _bpe(proto: Any, unknown: int, ignore_merges: bool) -> models.BPE:
    """SentencePiece stores no merges: it joins whichever two neighbours make the piece with the best score."""
    vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    ranked = sorted((piece for piece in proto.pieces if piece.type == _Piece.NORMAL), key=lambda piece: -piece.score)
    known = {piece.piece for piece in ranked}
    halves = ((piece.piece[:at], piece.piece[at:]) for piece in ranked for at in range(len(piece.piece) - 1, 0, -1))
    return models.BPE(
        vocabulary,
        [(left, right) for left, right in halves if left in known and right in known],
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=ignore_merges,  # no merge leads to a user-defined piece
    )


def _normalizers(spec: Any) -> list[normalizers.Normalizer]:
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


def _splits(proto: Any, whole: list[str]) -> list[pre_tokenizers.PreTokenizer]:
    """User-defined pieces are never cut or joined. Cutting into words changes no id, and makes long texts quick."""
    patterns = [re.escape(piece) for piece in sorted(whole, key=len, reverse=True)]
    splits: list[Any] = [pre_tokenizers.Split(Regex("|".join(patterns)), "isolated")] if whole else []
    if not any("▁" in piece.piece.lstrip("▁") for piece in proto.pieces):
        splits.append(pre_tokenizers.Split(Regex("▁+[^▁]*"), "isolated"))
    spans_the_cut = any("<0" in piece.piece for piece in proto.pieces if piece.type != _Piece.BYTE)
    if proto.trainer_spec.byte_fallback and not spans_the_cut:
        # The text "<0x41>" is not the byte of that name.
        splits.append(pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    return splits
