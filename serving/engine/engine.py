"""The engine: requests in, updates out. The host prepares each step while the device runs the one before."""

import dataclasses
import itertools
import logging
import secrets
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from ...errors import UserError
from ...inputs.tokenizer.tokenizer import Tokenizer
from ...sharding import Layout
from ...weights.sources import ModelSource, open_source
from ...weights.tokenizer_files import adapter_tokenizer, open_tokenizer
from .config import EngineConfig
from .detokenizer import Output
from .pages import Pages
from .request import (
    Sampling,
    Stats,
    TextFormat,
    TokenLogprob,
    Update,
    check_request,
    default_sampling,
    eos_ids,
    text_format,
)
from .runner import Runner
from .sampler import Drawn
from .scheduler import Chunk, Scheduler, Sequence
from .sizing import size_engine
from .weights import EngineWeights, ServedWeights

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Request:
    sequence: Sequence
    output: Output
    prompt_logprobs: list[TokenLogprob | None] | None  # until they are sent


class Engine:
    """A `request.Backend`."""

    def __init__(
        self,
        config: EngineConfig,
        source: ModelSource,
        tokenizer: Tokenizer,
        devices: list[jax.Device] | Layout,
        weights: EngineWeights | None = None,  # in place of the source's
    ):
        if source.arch.scores:
            raise UserError(f"{source.name} is a reward model, and writes no text. Score with it in `serve.py batch`.")
        self.tokenizer, self.defaults = tokenizer, default_sampling(config.sampling)
        self.vocab_size = min(tokenizer.vocab_size, source.arch.vocab_size)
        weights = weights or ServedWeights(config, source)
        self._adapter_numbers = weights.numbers
        self.adapters: Mapping[str, TextFormat] = {
            name: _adapter_format(config, name, adapter, self.vocab_size) for name, adapter in weights.adapters.items()
        }
        programs, like, self.max_length = size_engine(
            config, source.arch, self.vocab_size, devices, None, weights.formats
        )
        self._runner = Runner(programs, weights, like, self.max_length)
        self._scheduler = Scheduler(programs.limits, source.arch.rope_length)
        self.eos_ids = eos_ids(source.generation_config, tokenizer)
        self._ids = itertools.count()
        self._requests: dict[int, _Request] = {}
        self._instant: dict[int, Update] = {}  # results that needed no computing
        self._in_flight: tuple[list[Chunk], list[tuple[int, Drawn]]] = ([], [])

    def set_weights(self, weights: EngineWeights | None) -> None:
        """Between requests. None only frees the memory. Cached prefixes belong to the old weights, and are dropped."""
        assert not self.busy
        self._in_flight, self._scheduler.pages = ([], []), Pages(self._scheduler.limits.pages)
        self._runner.load(weights)

    def add(self, prompt: list[int], sampling: Sampling) -> int:
        check_request(self, prompt, sampling)
        tokenizer, stop_ids = text_format(self, sampling.adapter)
        adapter = self._adapter_numbers[sampling.adapter]
        if sampling.seed is None:
            sampling = dataclasses.replace(sampling, seed=secrets.randbits(64))
        output = Output(tokenizer, prompt, sampling, stop_ids, self.max_length)
        sequence = Sequence(next(self._ids), list(prompt), len(prompt), len(prompt) + output.left, sampling, adapter)
        request = _Request(sequence, output, [None] if sampling.prompt_logprobs else None)
        if output.left or sequence.unscored:
            self._requests[sequence.id] = request
            self._scheduler.waiting.append(sequence)
        else:
            update = Update(sequence.id, prompt_logprobs=request.prompt_logprobs, finish_reason="length")
            self._instant[sequence.id] = update
        return sequence.id

    def abort(self, id: int) -> None:
        self._instant.pop(id, None)
        if request := self._requests.pop(id, None):
            self._scheduler.remove(request.sequence)

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._instant)

    def step(self) -> list[Update]:
        chunks = self._scheduler.schedule()
        ready = (chunks, self._runner.launch(chunks) if chunks else [])
        if not self._scheduler.limits.draft_tokens:  # a draft is looked up in the latest tokens, so it has to wait
            ready, self._in_flight = self._in_flight, ready
        updates, self._instant = list(self._instant.values()), {}
        results = _unpack(ready[1], any(_wants_logprobs(chunk.sequence) for chunk in ready[0]))
        for chunk in ready[0]:
            scored, drawn = (list(itertools.islice(results, len(part))) for part in (chunk.scores, chunk.samples))
            if (request := self._requests.get(chunk.sequence.id)) and (
                update := self._take(request, chunk, scored, drawn)
            ):
                updates.append(update)
        return updates

    def stats(self) -> Stats:
        scheduler, pages = self._scheduler, self._scheduler.pages
        queues = len(scheduler.running), len(scheduler.waiting)
        return Stats(*queues, pages.count - pages.free, pages.count, scheduler.cached_tokens, scheduler.preemptions)

    def warm_up(self) -> None:
        log.info("Compiling for every size of step. Later starts take the programs from a cache.")
        self._runner.warm_up()

    def _take(
        self, request: _Request, chunk: Chunk, scored: list[TokenLogprob], drawn: list[TokenLogprob]
    ) -> Update | None:
        sequence, top = request.sequence, request.sequence.sampling.logprobs
        update = Update(sequence.id)
        if request.prompt_logprobs is not None:
            request.prompt_logprobs += [each._replace(top=each.top[: top or 0]) for each in scored]
            if len(request.prompt_logprobs) == sequence.prompt_length and not request.output.left:
                update.finish_reason = "length"
        if not drawn and not update.finish_reason:
            return None
        update.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, None

        sequence.pending -= bool(drawn)
        # Each token was drawn as if the draft before it were right, so it counts as long as that is so.
        for each, guess in zip(drawn, [*chunk.draft, None], strict=False):
            sequence.tokens.append(each.token)
            request.output.push(each.token, update)
            if top is not None:
                update.logprobs.append(each._replace(top=each.top[:top]))
            if update.finish_reason or each.token != guess:
                break
            sequence.computed += 1
        if update.finish_reason:
            self.abort(sequence.id)
        return update


def load_engine(config: EngineConfig, devices: list[jax.Device] | None = None) -> Engine:
    source = open_source(config.model.source)
    return Engine(config, source, open_tokenizer(config.tokenizer, source), devices or jax.local_devices())


def _adapter_format(config: EngineConfig, name: str, adapter: ModelSource, vocab_size: int) -> TextFormat:
    tokenizer = adapter_tokenizer(config.tokenizer, adapter)
    if min(tokenizer.vocab_size, adapter.arch.vocab_size) > vocab_size:
        raise UserError(
            f"serve.adapters.{name} has {tokenizer.vocab_size} tokens, and the served model has {vocab_size}. Serve it"
            f" alone, or give both its tokenizer with tokenizer.source={adapter.name}."
        )
    return TextFormat(tokenizer, eos_ids(adapter.generation_config, tokenizer))


def _wants_logprobs(sequence: Sequence) -> bool:
    return sequence.sampling.logprobs is not None or sequence.sampling.prompt_logprobs


def _unpack(batches: list[tuple[int, Drawn]], with_logprobs: bool) -> Iterator[TokenLogprob]:
    """Waits for the device."""
    for count, drawn in batches:
        if with_logprobs:
            for token, logprob, tokens, logprobs in zip(
                *(np.asarray(part)[:count].tolist() for part in drawn), strict=True
            ):
                yield TokenLogprob(token, logprob, tuple(zip(tokens, logprobs, strict=True)))
        else:
            yield from (TokenLogprob(token, 0.0, ()) for token in np.asarray(drawn.token)[:count].tolist())
