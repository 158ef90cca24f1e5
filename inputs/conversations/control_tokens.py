"""Keeps a template's control tokens apart from text that only spells one.

Before rendering, such a spelling is swapped for a placeholder. When the rendering is tokenized, the placeholder turns
back into that text, and gets the ids of ordinary characters.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers

from ...errors import UserError

# No row or request can know it. It has only letters and digits, which a template's filters leave alone.
_SECRET = f"q{secrets.token_hex(6)}"
_PLACEHOLDER = re.compile(rf"{_SECRET}t(\d+)x")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for the longest of the texts. It branches letter by letter, since there may be thousands."""

    def branch(endings: list[str]) -> str:
        groups = itertools.groupby(filter(None, endings), lambda ending: ending[0])
        choices = [re.escape(first) + branch([ending[1:] for ending in group]) for first, group in groups]
        if len(choices) == 1 and endings[0]:
            return choices[0]
        return f"(?:{'|'.join(choices)}){'' if endings[0] else '?'}" if choices else ""

    ordered = sorted(set(filter(None, texts)))
    return re.compile(branch(ordered) if ordered else "(?!)")


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, control: Collection[str], framing: Collection[str]):
        """`framing` are those of the `control` tokens that begin and end turns, which not even the assistant writes."""
        self._backend = backend
        self._added = {token.content: (index, token) for index, token in backend.get_added_tokens_decoder().items()}
        self._control, self._framing = any_of(control), any_of(framing)
        self._ids = {content: self._added[content][0] for content in control}
        self._contents = {index: content for content, index in self._ids.items()}
        self._cuts = any_of(content for content in control if self._splits_text(self._added[content][1]))
        self.longest = max(map(len, control), default=0)

    def escape(self, value: Any, by_assistant: bool = False) -> Any:
        """Returns a text, or the lists and objects that hold texts, with placeholders for the control tokens."""
        if isinstance(value, str):
            pattern = self._framing if by_assistant else self._control
            return pattern.sub(lambda found: f"{_SECRET}t{self._ids[found[0]]}x", value)
        if isinstance(value, dict):
            return {self.escape(key, by_assistant): self.escape(item, by_assistant) for key, item in value.items()}
        return [self.escape(item, by_assistant) for item in value] if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        """Returns the text as it was written, to be shown and not to be tokenized."""
        return _PLACEHOLDER.sub(lambda found: self._contents[int(found[1])], text)

    def split(self, text: str) -> list[str]:
        """Returns the text cut before each control token. Its ids are those of these segments, one after another."""
        edges = [0, *(found.start() for found in self._cuts.finditer(text) if found.start()), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges)]

    def encode(self, segments: Iterable[str]) -> dict[str, list[int]]:
        """Returns the ids of each distinct segment, with no BOS or EOS added."""
        distinct = dict.fromkeys(segments)
        for segment in distinct:
            check_unicode(segment)
        plain = [segment for segment in distinct if not has_placeholders(segment)]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        found = {segment: encoding.ids for segment, encoding in zip(plain, encodings, strict=True)}
        return found | {segment: self._encode_escaped(segment) for segment in distinct if segment not in found}

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of text that follows other tokens. Alone, some tokenizers would put a space before it."""
        anchor = "!" if text[:1].isdigit() else "0"  # of another kind than the text, so that the two do not merge
        ids = self.encode([anchor, anchor + text, text])
        before, both = ids[anchor], ids[anchor + text]
        return both[len(before) :] if both[: len(before)] == before else ids[text]

    def _encode_escaped(self, segment: str) -> list[int]:
        backend, own_ids = self._renamed
        text = self.restore(self._control.sub(lambda found: self._new_name(found[0]), segment))
        ids: list[int] = []
        for index in backend.encode(text, add_special_tokens=False).ids:
            if index in own_ids:
                ids.append(own_ids[index])
            elif index in self._contents and self._contents[index] in text:  # a SentencePiece model has it as a piece
                ids += [token.id for character in self._contents[index] for token in backend.model.tokenize(character)]
            else:
                ids.append(index)
        return ids

    @functools.cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy of the tokenizer that knows the control tokens only by new names, and our id for each that it adds."""
        settings = json.loads(self._backend.to_str()) | {"added_tokens": [], "post_processor": None}
        backend = tokenizers.Tokenizer.from_str(json.dumps(settings))
        names = {content: self._new_name(content) if content in self._ids else content for content in self._added}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(names[content], **{flag: getattr(token, flag) for flag in flags})
                for content, (_, token) in self._added.items()
            ]
        )
        new_ids = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        return backend, {new_ids[names[content]]: index for content, (index, _) in self._added.items()}

    def _new_name(self, content: str) -> str:
        return f"<{_SECRET}c{self._ids[content]}>"

    def _splits_text(self, token: tokenizers.AddedToken) -> bool:
        """Returns whether the ids from this token on are the same whatever precedes it."""
        normalizer = self._backend.normalizer if token.normalized else None
        unchanged = normalizer is None or normalizer.normalize_str(token.content) == token.content
        return unchanged and not token.lstrip and not token.single_word


def has_placeholders(text: str) -> bool:
    return _SECRET in text


def check_unicode(text: str) -> None:
    """JSON can hold half a surrogate pair, on which the tokenizer fails without saying where or why."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{text[error.start]!a} is half of a character. Remove it.") from None
