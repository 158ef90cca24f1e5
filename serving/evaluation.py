"""lm-evaluation-harness on any back end. Text becomes tokens just as in the harness's own transformers model, HFLM."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ..configs.base import Config
from ..errors import UserError, suggest
from ..inputs.conversations.codec import Conversation, codec_for
from ..inputs.conversations.control_tokens import has_placeholders
from ..inputs.conversations.messages import read_messages
from .engine.request import FIELDS, Backend, BadRequest, Sampling, Update, complete

try:
    from lm_eval import evaluator, utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
except ImportError as error:
    raise UserError(f"eval needs lm-evaluation-harness ({error}): pip install 'lm-eval>=0.4.13'") from error

log = logging.getLogger(__name__)
_SCORE = Sampling(max_tokens=0, logprobs=1, prompt_logprobs=True)


class HarnessModel(TemplateLM):
    def __init__(self, backend: Backend, seed: int = 0):
        super().__init__()
        self._backend, self._tokenizer, self._seed = backend, backend.tokenizer, seed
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
        codec, messages = codec_for(self._tokenizer), read_messages(chat_history, "the task's conversation")
        text = codec.prompt(Conversation(messages), add_generation_prompt, served=True)
        if add_generation_prompt:
            return text
        # The model is to continue the last message, so what the template writes after it goes.
        last = codec.tokens.escape(messages[-1]["content"], by_assistant=messages[-1]["role"] == "assistant")
        if (start := text.rfind(last.strip())) < 0:
            raise UserError("The chat template changes the text of the last message, so it cannot be continued.")
        return text[:start] + (last.lstrip() if text.startswith(last.lstrip(), start) else last.strip())

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request ends with the ids of a context and of its continuation. The context loses its beginning."""
        prompts, cut = [], 0
        for *_, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise UserError(f"A continuation has {len(continuation)} tokens, and at most {self.max_length} fit.")
            tokens = (context or [self.prefix_token_id]) + continuation
            cut += len(tokens) > self.max_length + 1
            prompts.append(tokens[-self.max_length - 1 :])
        scores = [(0.0, True)] * len(requests)
        for number, update in self._complete([(prompt, _SCORE) for prompt in prompts], "Scoring", cut):
            start = len(prompts[number]) - len(requests[number][-1])
            entries = [entry for entry in (update.prompt_logprobs or [])[start:] if entry]
            scores[number] = (
                sum(each.logprob for each in entries),
                all(each.top[0][0] == each.token for each in entries),
            )
        return scores

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (number, *utils.make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, _, _), (score, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += score
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        jobs, cut = [], 0
        for number, request in enumerate(requests):
            try:
                sampling = self._sampling(request.args[1], number)
            except BadRequest as error:
                raise UserError(f"The generation_kwargs of the task {request.task_name}: {error}") from error
            tokens = self.tok_encode(request.args[0]) or [self.prefix_token_id]
            room = self.max_length - (sampling.max_tokens or 0)
            cut += len(tokens) > room
            jobs.append((tokens[-room:], sampling))
        texts = [""] * len(jobs)
        for number, update in self._complete(jobs, "Generating", cut):
            # HFLM decodes the answer apart from its prompt, which loses a leading space with some tokenizers.
            text = self._tokenizer.decode(update.token_ids, skip_special_tokens=True)
            texts[number] = postprocess_generated_text(text, list(jobs[number][1].stop), None)
        return texts

    def _sampling(self, asked: dict[str, Any], number: int) -> Sampling:
        fields: dict[str, Any] = {"temperature": float(asked.get("do_sample") or 0), **normalize_gen_kwargs(asked)}
        del fields["do_sample"]
        fields["max_tokens"] = fields.pop("max_gen_toks")
        fields["stop"] = [stop for stop in fields.pop("until") if stop]
        if fields.get("num_beams") == 1:
            del fields["num_beams"]
        for name in fields.keys() - FIELDS:
            raise BadRequest(name, f"is not supported.{suggest(name, FIELDS)}")
        if fields["max_tokens"] >= self.max_length:
            raise BadRequest("max_gen_toks", f"is {fields['max_tokens']}, and with the prompt {self.max_length} fit.")
        return Sampling(seed=self._seed << 32 | number).updated(fields)

    def _complete(self, jobs: list[tuple[list[int], Sampling]], label: str, cut: int) -> Iterator[tuple[int, Update]]:
        if cut:
            log.warning("%d of %d prompts lose their beginning to fit serve.max_length.", cut, len(jobs))
        yield from tqdm(complete(self._backend, jobs), label, len(jobs), unit="request", mininterval=1)


class Tasks(NamedTuple):
    manager: TaskManager
    loaded: list[Any]  # the harness's tasks and groups, with their data


def load_tasks(names: list[str], folder: str = "") -> Tasks:
    """A task in `folder` wins over a built-in one of the same name."""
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
    return Tasks(manager, loaded)


def evaluate(
    backend: Backend,
    tasks: Tasks,
    config: Config,
    num_fewshot: int | None = None,
    limit: int | None = None,
    chat_template: bool = False,
) -> dict[str, Any]:
    """The harness's results. Few-shot examples are drawn with its default seed, so that scores compare with its own."""
    model = HarnessModel(backend, config.seed)
    try:
        results: Any = evaluator.simple_evaluate(
            model,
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
        "model": config.model.source,
        "backend": config.serve.backend,
        "dtype": config.model.dtype,
        "max_length": model.max_length,
        "chat_template": chat_template,
        "seed": config.seed,
    }
    return results


def check_output(name: str) -> Path:
    """Finds out before the work, and not after it, whether its result can be saved."""
    file = Path(name).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise UserError(f"--output: {name} is not a file that can be written.")
    return file


def report(results: dict[str, Any], output: Path | None) -> None:
    if output:
        output.write_text(json.dumps(results, indent=2, default=utils.handle_non_serializable) + "\n")
    print(utils.make_table(results))
