"""A back end over a transformers model, for architectures that this project lacks.

Each request has a cache and a forward pass of its own. That is slower than batching, but assumes nothing about how a
model pads, numbers its positions or keeps its state.
"""

import dataclasses
import inspect
import itertools
import logging
import secrets
import shlex
from collections.abc import Mapping
from typing import Any

from ..errors import UserError
from ..inputs.tokenizer.tokenizer import NO_TOKENIZER, SET_SOURCE, Tokenizer
from ..weights.family import CLASSIFIER
from ..weights.hub import locate, read_json
from ..weights.safetensors_io import fetch_weights
from ..weights.sources import is_ours
from ..weights.tokenizer_files import find_tokenizer, named_tokenizer
from .engine.config import EngineConfig
from .engine.detokenizer import Output
from .engine.request import (
    BadRequest,
    Sampling,
    Stats,
    TextFormat,
    TokenLogprob,
    Update,
    check_request,
    default_sampling,
    eos_ids,
)

try:
    import torch
    import transformers
except ImportError as error:
    raise UserError(f"serve.backend=torch needs {error.name}: pip install torch transformers") from error

log = logging.getLogger(__name__)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by version of transformers, and by model
_LENGTH_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")


@dataclasses.dataclass
class _Request:
    tokens: list[int]  # prompt and output
    prompt_length: int
    sampling: Sampling
    output: Output
    generator: torch.Generator
    cache: Any = None


class TorchBackend:
    def __init__(self, model: Any, tokenizer: Tokenizer, eos: set[int], config: EngineConfig):
        self._model, self.tokenizer, self.eos_ids, self.defaults = (
            model,
            tokenizer,
            eos,
            default_sampling(config.sampling),
        )
        self.adapters: Mapping[str, TextFormat] = {}
        text = model.config.get_text_config()
        self.vocab_size: int = min(text.vocab_size, tokenizer.vocab_size)
        longest = next((length for name in _LENGTH_NAMES if (length := getattr(text, name, None) or 0) > 0), 0)
        if not longest and not config.serve.max_length:
            raise UserError("The model's config.json gives no longest sequence. Set serve.max_length.")
        if longest and config.serve.max_length > longest:
            raise UserError(f"serve.max_length is {config.serve.max_length}, and the model takes at most {longest}.")
        self.max_length: int = config.serve.max_length or longest
        self._most_running = config.serve.max_sequences or 8  # more would take memory and gain no speed
        self._requests: dict[int, _Request] = {}
        self._ids = itertools.count()
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), "")
        if not self._cache_name:
            log.warning("%s has no cache that meshlm knows: each token rereads all before it.", type(model).__name__)

    def add(self, prompt: list[int], sampling: Sampling) -> int:
        if sampling.adapter:
            raise BadRequest("model", "must be the served model.")
        check_request(self, prompt, sampling)
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**64
        generator = torch.Generator().manual_seed((seed ^ (seed >> 32) * 0x9E3779B1) % 2**32)  # it uses 32 bits only
        output = Output(self.tokenizer, prompt, sampling, self.eos_ids, self.max_length)
        self._requests[id := next(self._ids)] = _Request(list(prompt), len(prompt), sampling, output, generator)
        return id

    def abort(self, id: int) -> None:
        self._requests.pop(id, None)

    def step(self) -> list[Update]:
        with torch.inference_mode():
            updates = [self._advance(*each) for each in itertools.islice(self._requests.items(), self._most_running)]
        for update in updates:
            if update.finish_reason:
                del self._requests[update.id]
        return updates

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def stats(self) -> Stats:
        running = min(len(self._requests), self._most_running)
        return Stats(running, len(self._requests) - running)

    def warm_up(self) -> None:
        """Nothing compiles."""

    def _advance(self, id: int, request: _Request) -> Update:
        update, sampling = Update(id), request.sampling
        score_prompt = sampling.prompt_logprobs and len(request.tokens) == request.prompt_length
        logits = self._forward(request, every_position=score_prompt)
        if score_prompt:
            pairs = zip(logits[:-1], request.tokens[1:], strict=True)
            update.prompt_logprobs = [None, *(self._logprob(row, token, sampling) for row, token in pairs)]
        if not request.output.left:
            update.finish_reason = "length"
            return update
        token = _sample(logits[-1, : self.vocab_size].to("cpu", torch.float64, copy=True), request)
        if sampling.logprobs is not None:
            update.logprobs.append(self._logprob(logits[-1], token, sampling))
        request.tokens.append(token)
        request.output.push(token, update)
        return update

    def _forward(self, request: _Request, every_position: bool) -> torch.Tensor:
        """The logits, [positions, vocabulary]."""
        options: dict[str, Any] = {self._cache_name: request.cache, "use_cache": True} if self._cache_name else {}
        if "logits_to_keep" in self._arguments and not every_position:
            options["logits_to_keep"] = 1
        tokens = request.tokens if request.cache is None else request.tokens[-1:]
        result = self._model(input_ids=torch.tensor([tokens], device=self._model.device), **options)
        request.cache = (
            next((result[name] for name in _CACHE_NAMES if name in result), None) if self._cache_name else None
        )
        return result.logits[0]

    def _logprob(self, logits: torch.Tensor, token: int, sampling: Sampling) -> TokenLogprob:
        logprobs = logits.float().log_softmax(-1)
        values, ids = logprobs[: self.vocab_size].topk(min(sampling.logprobs or 0, self.vocab_size))
        return TokenLogprob(token, logprobs[token].item(), tuple(zip(ids.tolist(), values.tolist(), strict=True)))


def _sample(logits: torch.Tensor, request: _Request) -> int:
    sampling = request.sampling
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(request.tokens).unique()
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    written, counts = torch.tensor(request.tokens[request.prompt_length :], dtype=torch.long).unique(return_counts=True)
    logits[written] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.temperature == 0:
        return int(logits.argmax())

    logits, ids = ((logits - logits.max()) / sampling.temperature).sort(descending=True, stable=True)
    chances = logits[: sampling.top_k if sampling.top_k > 0 else None].softmax(-1)
    keep = (chances.cumsum(-1) - chances < sampling.top_p) & (chances >= sampling.min_p * chances[0])
    keep[0] = True
    return int(ids[torch.multinomial(chances * keep, 1, generator=request.generator)])


def load_torch_backend(config: EngineConfig) -> TorchBackend:
    source, quant, prune = config.model.source, config.quant, config.prune
    if (
        config.serve.adapters
        or prune.sparsity
        or prune.pattern
        or {quant.weights, quant.kv_cache, prune.format} != {"none"}
    ):
        raise UserError("serve.backend=torch has no adapters, quantization or pruning. Leave those keys alone.")
    repository = locate(source, "model.source")
    if is_ours(repository.folder):
        raise UserError(
            f"serve.backend=torch reads Hugging Face models, and {source} is a run folder or converted folder. Export"
            f" it first: convert.py --model={shlex.quote(source)} --to=hf --output=DIR"
        )
    file = repository.folder / "config.json"
    if file.exists() and CLASSIFIER in str(read_json(file).get("architectures")):  # it would load, with a tied head
        raise UserError(f"{source} is a reward model. Score with `serve.py batch`, without serve.backend=torch.")
    section = config.tokenizer
    tokenizer = named_tokenizer(section) if section.source else find_tokenizer(repository, section.chat_template)
    if tokenizer is None:
        raise UserError(f"{repository.name} {NO_TOKENIZER} {SET_SOURCE}")
    repository.fetch(["generation_config.json"])
    if repository.remote or repository.bucket:
        fetch_weights(repository)

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    dtype = config.model.dtype
    if dtype == "auto":
        dtype = "float32" if device.type == "cpu" else "bfloat16"
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            repository.folder, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers passes on the errors of safetensors, torch and its config checks
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"transformers cannot load {source} (code in a model's folder is not run): {cause}") from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):  # transformers would leave them random
        raise UserError(f"{source} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    return TorchBackend(model.to(device), tokenizer, eos_ids(model.generation_config.to_dict(), tokenizer), config)
