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

# No row or request can know this secret. It has only letters and digits, which a template's filters leave alone.
_SECRET = f"q{secrets.token_hex(6)}"
_PLACEHOLDER = re.compile(rf"{_SECRET}t(\d+)x")


def longest_match_pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the texts at a place.

    It branches letter by letter, like a trie, because a plain alternation of thousands of texts would be slow.
    """

    def branch(suffixes: list[str]) -> str:
        groups = itertools.groupby(filter(None, suffixes), lambda suffix: suffix[0])
        choices = [re.escape(first) + branch([suffix[1:] for suffix in group]) for first, group in groups]
        if len(choices) == 1 and suffixes[0]:
            return choices[0]
        return f"(?:{'|'.join(choices)}){'' if suffixes[0] else '?'}" if choices else ""

    ordered = sorted(set(filter(None, texts)))
    return re.compile(branch(ordered) if ordered else "(?!)")


class ControlTokens:
    """Escapes control tokens in messages, and tokenizes a rendering so that only the template's own stay tokens."""

    def __init__(self, backend: tokenizers.Tokenizer, control: Collection[str], framing: Collection[str]):
        """`framing` are the `control` tokens that begin and end turns, which not even the assistant may write."""
        self._backend = backend
        self._added = {token.content: (index, token) for index, token in backend.get_added_tokens_decoder().items()}
        self._control = longest_match_pattern(control)
        self._framing = longest_match_pattern(framing)
        self._ids = {content: self._added[content][0] for content in control}
        self._contents = {index: content for content, index in self._ids.items()}
        self._split_points = longest_match_pattern(
            content for content in control if self._splits_text(self._added[content][1])
        )
        self.longest = max(map(len, control), default=0)  # in characters

    def escape(self, value: Any, by_assistant: bool = False) -> Any:
        """Returns a text, or the lists and objects that hold texts, with placeholders for the control tokens."""
        if isinstance(value, str):
            pattern = self._framing if by_assistant else self._control
            return pattern.sub(lambda match: f"{_SECRET}t{self._ids[match[0]]}x", value)
        if isinstance(value, dict):
            return {self.escape(key, by_assistant): self.escape(item, by_assistant) for key, item in value.items()}
        return [self.escape(item, by_assistant) for item in value] if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        """Returns the text as it was written, to be shown and not to be tokenized."""
        return _PLACEHOLDER.sub(lambda match: self._contents[int(match[1])], text)

    def split(self, text: str) -> list[str]:
        """Returns the text cut before each control token. Its ids are those of these segments, one after another."""
        edges = [0, *(match.start() for match in self._split_points.finditer(text) if match.start()), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges)]

    def encode(self, segments: Iterable[str]) -> dict[str, list[int]]:
        """Returns the ids of each distinct segment, with no BOS or EOS added."""
        distinct = dict.fromkeys(segments)
        for segment in distinct:
            check_unicode(segment)
        plain = [segment for segment in distinct if not has_placeholders(segment)]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        ids = {segment: encoding.ids for segment, encoding in zip(plain, encodings, strict=True)}
        return ids | {segment: self._encode_escaped(segment) for segment in distinct if segment not in ids}

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of text that follows other tokens. Alone, some tokenizers would put a space before it."""
        anchor = "!" if text[:1].isdigit() else "0"  # of another kind than the text, so that the two do not merge
        ids = self.encode([anchor, anchor + text, text])
        before, both = ids[anchor], ids[anchor + text]
        return both[len(before) :] if both[: len(before)] == before else ids[text]

    def _encode_escaped(self, segment: str) -> list[int]:
        """Returns the ids of a segment with placeholders.

        The real control tokens get secret names, and the placeholders turn back into text. A tokenizer that knows only
        the secret names then reads that text as ordinary characters.
        """
        backend, original_ids = self._renamed_backend
        text = self.restore(self._control.sub(lambda match: self._new_name(match[0]), segment))
        ids: list[int] = []
        for index in backend.encode(text, add_special_tokens=False).ids:
            if index in original_ids:
                ids.append(original_ids[index])
            elif index in self._contents and self._contents[index] in text:  # a SentencePiece model has it as a piece
                ids += [token.id for character in self._contents[index] for token in backend.model.tokenize(character)]
            else:
                ids.append(index)
        return ids

    @functools.cached_property
    def _renamed_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy of the tokenizer that knows the control tokens only by secret names, and a map to the true ids."""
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
    """Refuses a text with half a surrogate pair. JSON can hold one, and the tokenizer fails on it without a cause."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{text[error.start]!a} is half of a character. Remove it.") from None
