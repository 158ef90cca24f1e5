"""What goes into a back end and what comes out. Batch jobs, chat, HTTP and evaluation all speak this."""

import dataclasses
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ...configs.base import SamplingConfig
from ...errors import UserError
from ...inputs.conversations.codec import stop_ids
from ...inputs.tokenizer.tokenizer import Tokenizer
from ...weights.hub import ids_in

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 300
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_CHOICES = 128  # the largest `n`


class BadRequest(UserError):
    def __init__(self, field: str, problem: str):
        super().__init__(f"{field} {problem}")
        self.field = field


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The logits get their bias, then the penalties, the temperature, top-k, top-p and min-p, in that order."""

    max_tokens: int | None = None  # None goes on to the longest sequence; 0 only scores the prompt
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 keep all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of prompt and output (arXiv 1909.05858)
    presence_penalty: float = 0.0  # on the tokens of the output, once
    frequency_penalty: float = 0.0  # on the tokens of the output, for each time
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report the output's log-probabilities, with this many alternatives
    prompt_logprobs: bool = False  # and the prompt's
    adapter: str = ""  # a name in serve.adapters; requests give it as their `model`

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, kind, low, high)
        for name in ("ignore_eos", "prompt_logprobs"):
            if not isinstance(getattr(self, name), bool):
                raise BadRequest(name, "must be true or false.")
        if len(self.stop) > MAX_STOPS or not all(
            isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in self.stop
        ):
            raise BadRequest("stop", f"takes at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters.")
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(self, name)) > MAX_LOGIT_BIASES:
                raise BadRequest(name, f"takes at most {MAX_LOGIT_BIASES} tokens.")
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, float, -100, 100)

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def updated(self, fields: Mapping[str, Any]) -> "Sampling":
        """With the values of a JSON object, where they are not null. The caller checks names not in `FIELDS`."""
        given = {name: fields[name] for name in FIELDS if fields.get(name) is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]] if given["stop"] else []
        for name in given.keys() & {"stop", "stop_token_ids"}:
            if not isinstance(given[name], list | tuple):
                raise BadRequest(name, "must be a list.")
            given[name] = tuple(given[name])
        if "logit_bias" in given:
            try:
                given["logit_bias"] = {int(token): bias for token, bias in given["logit_bias"].items()}
            except (AttributeError, ValueError):
                raise BadRequest("logit_bias", "must map token ids to numbers.") from None
        return dataclasses.replace(self, **given)

    def choices(self, n: Any) -> list["Sampling"]:
        """One for each of `n` answers to a prompt, with seeds of their own. The prefix cache shares their prompt."""
        check_number("n", n, int, 1, MAX_CHOICES)
        seed = secrets.randbits(63) if self.seed is None else self.seed
        return [dataclasses.replace(self, seed=(seed + number * 0x9E3779B97F4A7C15) % 2**64) for number in range(n)]


FIELDS = tuple(field.name for field in dataclasses.fields(Sampling) if field.name != "adapter")
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, 2**31),
    "temperature": (float, 0, 100),
    "top_k": (int, -1, 2**31 - 1),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
}


def default_sampling(config: SamplingConfig) -> Sampling:
    return Sampling(max_tokens=config.max_tokens or None, temperature=config.temperature)


def eos_ids(generation_config: Mapping[str, Any], tokenizer: Tokenizer) -> set[int]:
    """Returns the ids that end an answer: those of the generation config, and those that training ends one with."""
    return {*ids_in(generation_config, "eos_token_id"), *stop_ids(tokenizer)}


def check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int if kind is int else int | float)
        or not low <= value <= high
    ):
        noun = "whole number" if kind is int else "number"
        raise BadRequest(name, f"must be a {noun} from {low} to {high}, not {str(value)[:40]!r}.")


class TokenLogprob(NamedTuple):
    """Under the model itself: before bias, penalties and temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens and their log-probabilities, best first


@dataclasses.dataclass
class Update:
    """What a request has gained since its last update."""

    id: int
    token_ids: list[int] = dataclasses.field(default_factory=list)  # with the token that stopped it, if one did
    text: str = ""  # without special tokens and the stop string; it may lag behind the ids
    logprobs: list[TokenLogprob] = dataclasses.field(default_factory=list)  # one for each id, if asked for
    prompt_logprobs: list[TokenLogprob | None] | None = None  # whole, in the first update; the first entry is None
    finish_reason: str | None = None  # "stop" or "length", in the last update

    def extend(self, later: "Update") -> None:
        self.token_ids += later.token_ids
        self.text += later.text
        self.logprobs += later.logprobs
        self.prompt_logprobs = self.prompt_logprobs or later.prompt_logprobs
        self.finish_reason = later.finish_reason


class Stats(NamedTuple):
    running: int
    waiting: int
    pages_used: int = 0
    pages: int = 0
    cached_tokens: int = 0  # prompt tokens taken from the prefix cache, so far
    preemptions: int = 0


class TextFormat(NamedTuple):
    """How a served model or adapter reads its prompts and ends its answers."""

    tokenizer: Tokenizer  # with the chat template
    eos_ids: set[int]


class Backend(Protocol):
    """Not thread-safe: one thread makes all the calls."""

    tokenizer: Tokenizer
    vocab_size: int  # ids from here on are refused
    max_length: int  # of prompt and output together
    eos_ids: set[int]
    adapters: Mapping[str, TextFormat]  # by their names in serve.adapters
    defaults: Sampling  # for what a request leaves out

    def add(self, prompt: list[int], sampling: Sampling) -> int:
        """Queues a request and returns its id, or raises BadRequest."""

    def abort(self, id: int) -> None:
        """The request gets no further update. An id that has finished is passed over."""

    def step(self) -> list[Update]:
        """Does some work. Call it while `busy`."""

    @property
    def busy(self) -> bool: ...

    def stats(self) -> Stats: ...

    def warm_up(self) -> None:
        """Compiles everything that any request could need."""


def text_format(backend: Backend, adapter: str) -> TextFormat:
    """Returns the named adapter's tokenizer and stop tokens, or the served model's if the name is empty."""
    if not adapter:
        return TextFormat(backend.tokenizer, backend.eos_ids)
    if adapter not in backend.adapters:
        raise BadRequest("model", f"must be the served model or one of serve.adapters, not {adapter[:100]!r}.")
    return backend.adapters[adapter]


def check_request(backend: Backend, prompt: Any, sampling: Sampling) -> None:
    """What `add` checks. Any thread may call it. Output that would pass `max_length` is cut there, as "length"."""
    if not isinstance(prompt, list) or not prompt:
        raise BadRequest("prompt", "is empty: it needs at least one token.")
    if len(prompt) + (sampling.max_tokens != 0) > backend.max_length:
        raise BadRequest(
            "prompt", f"has {len(prompt)} tokens, and prompt and output together may have {backend.max_length}."
        )
    for name, ids in {
        "prompt": prompt,
        "stop_token_ids": sampling.stop_token_ids,
        "logit_bias": sampling.logit_bias,
    }.items():
        for token in ids:
            if type(token) is not int or not 0 <= token < backend.vocab_size:
                raise BadRequest(
                    name, f"has {str(token)[:40]!r}, which is no token id from 0 to {backend.vocab_size - 1}."
                )


def complete(
    backend: Backend, requests: Iterable[tuple[list[int], Sampling]], ahead: int = 256
) -> Iterator[tuple[int, Update]]:
    """Each request's number and whole result, as they finish. At most `ahead` are in the back end at a time."""
    queue, open_ = enumerate(requests), dict[int, tuple[int, Update]]()
    try:
        while True:
            while len(open_) < ahead and (item := next(queue, None)):
                id = backend.add(*item[1])
                open_[id] = (item[0], Update(id))
            if not open_:
                return
            for update in backend.step():
                open_[update.id][1].extend(update)
                if update.finish_reason:
                    yield open_.pop(update.id)
    finally:
        for id in open_:
            backend.abort(id)
