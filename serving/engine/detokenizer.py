"""Turns a request's tokens into text as they come, and decides when it has finished."""

from collections.abc import Collection

from ...inputs.tokenizer.tokenizer import Tokenizer
from .request import Sampling, Update

_CONTEXT = 4  # prompt tokens that are decoded too, because some tokenizers drop the space that begins a text
_PATIENCE = 32  # text that still ends within a character after this many tokens is broken for good


class Output:
    """The pieces of text add up to the same whole however the tokens are grouped into updates."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling, eos_ids: Collection[int], max_length: int
    ):
        self._tokenizer, self._stops = tokenizer, sampling.stop
        self._stop_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else eos_ids)}
        for stop in sampling.stop:  # a special token has no text for a stop string to match
            ids = tokenizer.encode(stop, add_special_tokens=False) if stop.isprintable() else []
            if len(ids) == 1 and stop.strip() and not self._decode(ids):
                self._stop_ids.add(ids[0])
        room = max_length - len(prompt)
        self.left = room if sampling.max_tokens is None else min(room, sampling.max_tokens)  # tokens still allowed
        self._settled = prompt[-_CONTEXT:]  # the latest tokens whose text is known
        if self._decode(self._settled).endswith("\ufffd"):
            self._settled = []
        self._unsettled: list[int] = []
        self._held = ""  # text that may turn out to begin a stop string
        self._uncleaned = ""  # and after it, text whose spaces the tokenizer may yet remove

    def push(self, token: int, update: Update) -> None:
        """Adds the token, any text that is now certain, and the finish reason if there is one, to `update`."""
        self.left -= 1
        update.token_ids.append(token)
        if token in self._stop_ids:
            update.finish_reason = "stop"
        else:
            self._unsettled.append(token)
            update.finish_reason = None if self.left else "length"
        last = update.finish_reason is not None
        text, self._uncleaned = self._tokenizer.clean_up(self._uncleaned + self._settle(last), final=last)
        self._held += text

        found = [(at + len(stop), at) for stop in self._stops if (at := self._held.find(stop)) >= 0]
        if found:
            update.finish_reason, end = "stop", min(found)[1]
        elif update.finish_reason or not self._stops:
            end = len(self._held)
        else:
            starts = (
                at for at in range(len(self._held)) if any(stop.startswith(self._held[at:]) for stop in self._stops)
            )
            end = next(starts, len(self._held))
        update.text += self._held[:end]
        self._held = self._held[end:]

    def _settle(self, last: bool) -> str:
        """The text of the unsettled tokens, unless it ends within a character. One cut off by the end is left out."""
        text = self._decode(self._settled + self._unsettled)[len(self._decode(self._settled)) :]
        if text.endswith("\ufffd"):
            if last:
                return text.rstrip("\ufffd")
            if len(self._unsettled) < _PATIENCE:
                return ""
        if text:
            self._settled, self._unsettled = self._unsettled, []
        elif self._unsettled and not self._decode(self._unsettled * 2):  # special tokens have no text
            self._unsettled = []
        return text

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up=False)
