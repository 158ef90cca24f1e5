"""Turns a request's tokens into text as they come, and decides when the request has finished."""

from collections.abc import Collection

from ...inputs.tokenizer.tokenizer import Tokenizer
from .request import RequestOutput, Sampling

_CONTEXT_TOKENS = 4  # of the prompt, decoded too because some tokenizers drop the space that begins a text
_MAX_PARTIAL_TOKENS = 32  # text that still ends within a character after this many tokens is broken for good


class Detokenizer:
    """Decodes one request's tokens incrementally, and checks its stop tokens, stop strings and length.

    The pieces of text add up to the same whole however the tokens are grouped into outputs.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling, eos_ids: Collection[int], max_length: int
    ):
        self._tokenizer = tokenizer
        self._stops = sampling.stop
        self._stop_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            self._stop_ids.update(eos_ids)
        for stop in sampling.stop:  # a special token has no text for a stop string to match, so its id stops
            ids = tokenizer.encode(stop, add_special_tokens=False) if stop.isprintable() else []
            if len(ids) == 1 and stop.strip() and not self._decode(ids):
                self._stop_ids.add(ids[0])

        room = max_length - len(prompt)
        self.remaining_tokens = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self._context_ids = prompt[-_CONTEXT_TOKENS:]  # the latest tokens whose text is known
        if self._decode(self._context_ids).endswith("\ufffd"):
            self._context_ids = []
        self._pending_ids: list[int] = []  # tokens after those, which end within a character
        self._withheld_text = ""  # text that may turn out to begin a stop string
        self._uncleaned_text = ""  # text after that, whose spaces the tokenizer may yet remove

    def push(self, token: int, output: RequestOutput) -> None:
        """Adds the token, any text that is now certain, and the finish reason if there is one, to `output`."""
        self.remaining_tokens -= 1
        output.token_ids.append(token)
        if token in self._stop_ids:
            output.finish_reason = "stop"
        else:
            self._pending_ids.append(token)
            output.finish_reason = None if self.remaining_tokens else "length"
        is_last = output.finish_reason is not None
        uncleaned = self._uncleaned_text + self._decode_pending(is_last)
        cleaned, self._uncleaned_text = self._tokenizer.clean_up(uncleaned, final=is_last)
        text = self._withheld_text + cleaned

        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            output.finish_reason = "stop"
            _, end = min(matches)  # the stop string that is complete first
        elif is_last or not self._stops:
            end = len(text)
        else:
            end = self._start_of_partial_stop(text)
        output.text += text[:end]
        self._withheld_text = text[end:]

    def _start_of_partial_stop(self, text: str) -> int:
        """Returns where the longest end of `text` that begins a stop string starts, or else the text's length."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

    def _decode_pending(self, is_last: bool) -> str:
        """Returns the text of the pending tokens, or "" while it ends within a character.

        A character that the end of the output cuts off is left out.
        """
        text = self._decode(self._context_ids + self._pending_ids)[len(self._decode(self._context_ids)) :]
        if text.endswith("\ufffd"):
            if is_last:
                return text.rstrip("\ufffd")
            if len(self._pending_ids) < _MAX_PARTIAL_TOKENS:
                return ""
        if text:
            self._context_ids = self._pending_ids
            self._pending_ids = []
        elif self._pending_ids and not self._decode(self._pending_ids * 2):  # special tokens have no text
            self._pending_ids = []
        return text

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up=False)
