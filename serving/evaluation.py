"""Runs lm-evaluation-harness on any back end. Text is tokenized as in the harness's own transformers model, HFLM."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ..configs.base import ModelConfig, ServeConfig
from ..errors import UserError, suggest
from ..inputs.conversations.codec import Conversation, codec_for
from ..inputs.conversations.control_tokens import has_placeholders
from ..inputs.conversations.messages import read_messages
from .engine.request import Backend, BadRequest, RequestOutput, Sampling, complete
from .options import GenerationOptions

try:
    from lm_eval import evaluator, utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
except ImportError as error:
    raise UserError(f"eval needs lm-evaluation-harness ({error}): pip install 'lm-eval>=0.4.13'") from error

log = logging.getLogger(__name__)
_SCORE_PROMPT = Sampling(max_tokens=0, logprobs=1, prompt_logprobs=True)


class HarnessModel(TemplateLM):
    """A back end as one of the harness's models. `seed` decides the draws of tasks that sample."""

    def __init__(self, backend: Backend, seed: int = 0):
        super().__init__()
        self._backend = backend
        self._tokenizer = backend.tokenizer
        self._seed = seed
        # The harness counts the tokens that are read. A back end also counts the last, which is only predicted.
        self.max_length = backend.max_length - 1

    @property
    def eot_token_id(self) -> int:
        if self._tokenizer.eos_id is None:
            raise UserError("This task begins a text with BOS or EOS, and the tokenizer has neither.")
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            special = self._tokenizer.special_tokens
            prefix = special.get("bos_token") or special.get("eos_token")
            add_special_tokens = not (prefix and string.startswith(prefix))
        if has_placeholders(string):  # a message of `apply_chat_template` spells a control token
            return codec_for(self._tokenizer).encode(string)
        return self._tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        codec = codec_for(self._tokenizer)
        messages = read_messages(chat_history, "the task's conversation")
        text = codec.prompt(Conversation(messages), add_generation_prompt, served=True)
        if add_generation_prompt:
            return text
        # The model is to continue the last message, so what the template writes after it is cut off.
        last = codec.tokens.escape(messages[-1]["content"], by_assistant=messages[-1]["role"] == "assistant")
        start = text.rfind(last.strip())
        if start < 0:
            raise UserError("The chat template changes the text of the last message, so it cannot be continued.")
        return text[:start] + (last.lstrip() if text.startswith(last.lstrip(), start) else last.strip())

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy decoding would have written it.

        Each request ends with the ids of a context and of its continuation. A long context loses its beginning.
        """
        prompts = []
        num_truncated = 0
        for *_, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise UserError(f"A continuation has {len(continuation)} tokens, and at most {self.max_length} fit.")
            tokens = (context or [self.prefix_token_id]) + continuation
            num_truncated += len(tokens) > self.max_length + 1
            prompts.append(tokens[-self.max_length - 1 :])
        scores = [(0.0, True)] * len(requests)
        for index, output in self._complete([(prompt, _SCORE_PROMPT) for prompt in prompts], "Scoring", num_truncated):
            start = len(prompts[index]) - len(requests[index][-1])
            entries = [entry for entry in (output.prompt_logprobs or [])[start:] if entry]
            is_greedy = all(entry.top[0][0] == entry.token for entry in entries)
            scores[index] = sum(entry.logprob for entry in entries), is_greedy
        return scores

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, *utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        for (index, _, _), (score, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += score
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        backend_requests = []
        num_truncated = 0
        for index, request in enumerate(requests):
            try:
                sampling = self._sampling(request.args[1], index)
            except BadRequest as error:
                raise UserError(f"The generation_kwargs of the task {request.task_name}: {error}") from error
            tokens = self.tok_encode(request.args[0]) or [self.prefix_token_id]
            room = self.max_length - (sampling.max_tokens or 0)
            num_truncated += len(tokens) > room
            backend_requests.append((tokens[-room:], sampling))
        texts = [""] * len(backend_requests)
        for index, output in self._complete(backend_requests, "Generating", num_truncated):
            # HFLM decodes the answer apart from its prompt, which loses a leading space with some tokenizers.
            text = self._tokenizer.decode(output.token_ids, skip_special_tokens=True)
            _, sampling = backend_requests[index]
            texts[index] = postprocess_generated_text(text, list(sampling.stop), None)
        return texts

    def _sampling(self, gen_kwargs: dict[str, Any], index: int) -> Sampling:
        """Returns a task's generation_kwargs, which have transformers' names, as the parameters of request `index`."""
        fields: dict[str, Any] = {"temperature": float(gen_kwargs.get("do_sample") or 0)}
        fields |= normalize_gen_kwargs(gen_kwargs)
        del fields["do_sample"]
        fields["max_tokens"] = fields.pop("max_gen_toks")
        fields["stop"] = [stop for stop in fields.pop("until") if stop]
        if fields.get("num_beams") == 1:
            del fields["num_beams"]
        options = GenerationOptions.parse(fields)
        if fields["max_tokens"] >= self.max_length:
            raise BadRequest("max_gen_toks", f"is {fields['max_tokens']}, and with the prompt {self.max_length} fit.")
        return options.to_sampling(Sampling(seed=self._seed << 32 | index))

    def _complete(
        self, backend_requests: list[tuple[list[int], Sampling]], label: str, num_truncated: int
    ) -> Iterator[tuple[int, RequestOutput]]:
        if num_truncated:
            log.warning(
                "%d of %d prompts lose their beginning to fit serve.max_length.", num_truncated, len(backend_requests)
            )
        results = complete(self._backend, backend_requests)
        yield from tqdm(results, desc=label, total=len(backend_requests), unit="request", mininterval=1)


class HarnessTasks(NamedTuple):
    manager: TaskManager
    loaded: list[Any]  # the harness's tasks and groups, with their data


def load_tasks(names: list[str], folder: str = "") -> HarnessTasks:
    """Loads tasks, groups or tags with their data. A task in `folder` wins over a built-in one of the same name."""
    names = list(dict.fromkeys(name for name in names if name))
    if not names:
        raise UserError("eval needs --tasks, such as --tasks=piqa,gsm8k.")
    path = os.path.expanduser(folder) or None
    if path and not os.path.isdir(path):
        raise UserError(f"--task_dir: there is no folder {folder}.")
    manager = TaskManager(include_path=path, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):  # indexing the built-in ones is slow, but a group may list them
        manager = TaskManager(include_path=path)
    for name in names:
        if name not in manager.all_tasks:
            raise UserError(f"--tasks: there is no task {name}.{suggest(name.lower(), manager.all_tasks)}")
    loaded: list[Any] = []
    for name in names:
        try:
            found = manager.load([name])
        except Exception as error:  # a task runs its own code, and that of `datasets` and the hub client
            raise UserError(f"The task {name} or its data cannot be loaded: {type(error).__name__}: {error}") from error
        if any(getattr(task, "UNSAFE_CODE", False) for task in found["tasks"].values()):
            raise UserError(f"The task {name} runs the code that the model writes, which eval does not do.")
        loaded += [found["groups"][name]] if name in found["groups"] else found["tasks"].values()
    return HarnessTasks(manager, loaded)


def evaluate(
    backend: Backend,
    tasks: HarnessTasks,
    *,
    model: ModelConfig,
    serve: ServeConfig,
    seed: int,
    num_fewshot: int | None = None,
    limit: int | None = None,
    chat_template: bool = False,
) -> dict[str, Any]:
    """Runs the tasks and returns the harness's results, in which `model` and `serve` record what was evaluated.

    Few-shot examples are drawn with the harness's default seed, not with `seed`, so that scores compare with its own.
    """
    harness_model = HarnessModel(backend, seed)
    try:
        results: Any = evaluator.simple_evaluate(
            harness_model,
            tasks=tasks.loaded,
            task_manager=tasks.manager,
            num_fewshot=num_fewshot,
            limit=limit,
            apply_chat_template=chat_template,
            log_samples=False,
            torch_random_seed=None,  # type: ignore[arg-type]
        )
    except (AssertionError, ValueError) as error:  # how the harness refuses a task's settings
        raise UserError(f"lm-evaluation-harness stopped: {type(error).__name__}: {error}") from error
    results["config"] |= {
        "model": model.source,
        "backend": serve.backend,
        "dtype": model.dtype,
        "max_length": harness_model.max_length,
        "chat_template": chat_template,
        "seed": seed,
    }
    return results


def check_output(name: str) -> Path:
    """Returns the path for the results, and refuses one that cannot be written before any task has run."""
    file = Path(name).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise UserError(f"--output: {name} is not a file that can be written.")
    return file


def report(results: dict[str, Any], output: Path | None) -> None:
    """Prints the harness's table, and saves all results as JSON if there is an `output`."""
    if output:
        output.write_text(json.dumps(results, indent=2, default=utils.handle_non_serializable) + "\n")
    print(utils.make_table(results))
