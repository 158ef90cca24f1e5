"""Answers a file of requests, one output line for each, in order. Running again continues a job that was stopped."""

import collections
import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from .. import storage
from ..configs.base import Config
from ..errors import UserError
from ..inputs.readers.shards import nearest_path
from ..inputs.tokenizer.tokenizer import Tokenizer
from ..weights import file_fingerprints
from ..weights.checkpoints import saved_steps
from ..weights.sources import split_step
from .batch_input import (
    GENERATION_FIELDS,
    PASSED_ON,
    SCORE_FIELDS,
    Row,
    check_fields,
    prompt_tokens,
    read_rows,
    sampling_of,
    scored_tokens,
)
from .beam import MAX_WIDTH, beam_search
from .engine.request import Backend, BadRequest, TokenLogprob, Update, check_number, text_format
from .scoring import RewardModel

_SCORED_AT_ONCE = 256  # lines
_MOST_HELD = 4096  # lines that may wait in memory for an earlier one to finish


@dataclasses.dataclass
class _Line:
    """An output line in the making."""

    row: Row
    choices: list[Update] = dataclasses.field(default_factory=list)
    error: str = ""
    score: float | None = None  # a reward model's, in place of choices

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def fields(self) -> dict[str, Any]:
        fields = {name: self.row.fields[name] for name in PASSED_ON if name in self.row.fields}
        if self.error:
            return fields | {"error": f"{self.row.where}: {self.error}"}
        if self.score is not None:
            return fields | {"score": self.score}
        fields |= self._choice(self.choices[0])
        if (scores := self.choices[0].prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [each and _logprob(each) for each in scores]
        return fields | ({"choices": [self._choice(each) for each in self.choices]} if "n" in self.row.fields else {})

    def _choice(self, update: Update) -> dict[str, Any]:
        choice = {"text": update.text, "token_ids": update.token_ids, "finish_reason": update.finish_reason}
        asked = self.row.fields.get("logprobs", False) is not False
        return choice | ({"logprobs": [_logprob(each) for each in update.logprobs]} if asked else {})


def _logprob(entry: TokenLogprob) -> dict[str, Any]:
    def pair(token: int, logprob: float) -> dict[str, Any]:
        return {"token_id": token, "logprob": max(logprob, -9999.0)}  # JSON has no infinity

    return pair(entry.token, entry.logprob) | {"top": [pair(*each) for each in entry.top]}


class BatchJob:
    """Checks both files, and holds the output for itself until it is closed.

    Each output line opens with a checksum of its request, the model and the settings that decide the answer. That is
    how a later run knows that the lines it finds are its own.
    """

    def __init__(self, input: Path, output: Path, config: Config):
        self._model = config.model.source
        if not input.exists():
            nearest = nearest_path(input)
            raise UserError(f"--input: no such file: {input}." + (f" Did you mean {nearest}?" if nearest else ""))
        for flag, path in (("--input", input), ("--output", output)):
            if path.exists() and not path.is_file():
                raise UserError(f"{flag}: {path} must be a file, not a folder, pipe or device.")
        if output.exists() and output.samefile(input):
            raise UserError(f"--output: {output} is the input. Give another file.")
        if output.suffix == ".gz":
            raise UserError("--output is written as plain JSON Lines. Give a name without .gz.")
        self._rows = functools.partial(read_rows, input, config.data.max_row_bytes, config.data.encoding)
        self._output, self._seed, self._settings = output, config.seed, _settings(config)
        self._ahead, self._templated = 2 * (config.serve.max_sequences or 256), config.data.chat_template
        self.total, self.done, self._errors, self._first_error = sum(1 for _ in self._rows()), 0, 0, ""
        if not self.total:
            raise UserError(f'--input: {input} has no requests. Each is a line such as {{"prompt": "Hello"}}.')

        output.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_error:
            self._file = on_error.enter_context(output.open("a+b"))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"--output: another job is writing {output}.") from None
            except OSError:
                pass  # some network file systems have no locks
            self._resume()
            on_error.pop_all()
        self._found = self.done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def run(self, backend: Backend) -> None:
        rows = itertools.islice(enumerate(self._rows()), self.done, None)
        held, running = collections.deque[_Line](), dict[int, Update]()
        with tqdm(total=self.total, initial=self.done, unit="request", mininterval=1) as bar:

            def advance() -> None:
                for update in backend.step() if running else ():
                    running[update.id].extend(update)
                    if update.finish_reason:
                        del running[update.id]
                while held and held[0].finished:
                    self._write(held.popleft())
                    bar.update()

            for number, row in rows:
                # Beam search needs the back end to itself.
                while len(running) >= (1 if "beam_width" in row.fields else self._ahead) or len(held) >= _MOST_HELD:
                    advance()
                try:
                    held.append(line := _Line(row, self._start(backend, row, number)))
                    running |= {choice.id: choice for choice in line.choices if not choice.finish_reason}
                except UserError as error:
                    held.append(_Line(row, error=str(error)))
                if not running:
                    advance()
            while held:
                advance()

    def score(self, model: RewardModel, tokenizer: Tokenizer) -> None:
        """In place of `run`, for a reward model."""
        rows = itertools.islice(self._rows(), self.done, None)
        with tqdm(total=self.total, initial=self.done, unit="request", mininterval=1) as bar:
            while lines := [_Line(row) for row in itertools.islice(rows, _SCORED_AT_ONCE)]:
                sequences = []
                for line in lines:
                    try:
                        check_fields(line.row, SCORE_FIELDS, "a request to a reward model")
                        model.check(tokens := scored_tokens(model, tokenizer, line.row.fields))
                        sequences.append(tokens)
                    except UserError as error:
                        line.error = str(error)
                scores = iter(model.score(sequences).tolist())
                for line in lines:
                    line.score = None if line.error else next(scores)
                    if line.score is not None and not math.isfinite(line.score):  # JSON has no such number
                        line.error = f"the score is {line.score}. Check the weights, and model.dtype."
                    self._write(line)
                bar.update(len(lines))

    def summary(self) -> str:
        found = f" ({self._found} from an earlier run)" if self._found else ""
        errors = f" Errors: {self._errors}. The first is at {self._first_error}" if self._errors else ""
        return f"{self._output} has {self.done} of {self.total} lines{found}.{errors}"

    def _start(self, backend: Backend, row: Row, number: int) -> list[Update]:
        check_fields(row, GENERATION_FIELDS, "a request")
        sampling = sampling_of(backend.defaults, {"seed": self._seed << 32 | number} | row.fields)
        if row.fields.get("model", self._model) != self._model:
            sampling = dataclasses.replace(sampling, adapter=str(row.fields["model"]))
        prompt = prompt_tokens(text_format(backend, sampling.adapter).tokenizer, row.fields)
        choices = sampling.choices(row.fields.get("n", 1))
        if "beam_width" not in row.fields:
            return [Update(backend.add(prompt, choice)) for choice in choices]
        check_number("beam_width", row.fields["beam_width"], int, 1, MAX_WIDTH)
        if len(choices) > row.fields["beam_width"]:
            raise BadRequest("n", "must be at most beam_width.")
        if row.fields.get("temperature") or row.fields.keys() & {"top_k", "top_p", "min_p"}:
            raise BadRequest("beam_width", "draws nothing, so it cannot go with temperature, top_k, top_p or min_p.")
        return beam_search(backend, prompt, sampling, row.fields["beam_width"])[: len(choices)]

    def _checksum(self, row: Row) -> str:
        templated = [self._templated] if "completion" in row.fields else []  # no other request depends on it
        request = json.dumps([self._settings, row.fields, row.problem, *templated], sort_keys=True)
        return hashlib.sha256(request.encode()).hexdigest()[:12]

    def _write(self, line: _Line) -> None:
        fields = {"checksum": self._checksum(line.row)} | line.fields()
        text = json.dumps(fields, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # str.splitlines, for one, would end the line there
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        self._file.write(f"{text}\n".encode(errors="backslashreplace"))
        self._file.flush()
        self._count(fields)

    def _count(self, fields: dict[str, Any]) -> None:
        self.done += 1
        self._errors += "error" in fields
        self._first_error = self._first_error or fields.get("error", "")

    def _resume(self) -> None:
        """Counts the whole lines of the output, and drops the rest from one that was left unfinished."""
        self._file.seek(0)
        rows = self._rows()
        for stored in self._file:
            row = next(rows, None)
            # After a power cut, blocks that had not reached the disk read as NUL bytes. So does the start of an MP4.
            written = stored.partition(b"\0")[0]
            text = written if self.done or written or not stored.strip(b"\0") else stored
            opening = json.dumps({"checksum": self._checksum(row)})[:-1].encode() if row else None
            if opening and text[: len(opening)] == opening[: len(text)]:
                if not text.endswith(b"\n"):
                    self._file.truncate(self._file.tell() - len(stored))
                    self._file.seek(0, os.SEEK_END)
                    return
                with contextlib.suppress(ValueError):
                    self._count(json.loads(text))
                    continue
            raise UserError(
                f"--output: line {self.done + 1} of {self._output} was not written for this input, model and"
                " settings. Give another file, or delete this one to start again."
            )


def _settings(config: Config) -> str:
    """Returns what decides the answers, besides the requests.

    Weights that were replaced in their folder are another model, and so is RUN@best once it stands for another step.
    """

    def files(source: str) -> Any:
        run, step = split_step(source, "model.source")
        folder = storage.path(run, "model.source")
        if step is not None or storage.is_remote(folder):
            step = max(saved_steps(folder), default=None) if step is None else step
            mark = file_fingerprints.mark(
                file_fingerprints.matching_files(folder)
                if step is None
                else file_fingerprints.checkpoint_files(folder, step)
            )
            return [str(storage.absolute(folder)), step, {name: each["crc32c"] for name, each in mark.items()}]
        if not folder.is_dir():
            return source
        weights = (path for pattern in ("*.safetensors", "*.bin", "checkpoints/*") for path in folder.glob(pattern))
        return [str(folder.resolve()), sorted((path.name, int(path.stat().st_mtime)) for path in weights)]

    models = {name: files(source) for name, source in {"": config.model.source, **config.serve.adapters}.items()}
    sections = {name: getattr(config, name).to_dict() for name in ("sampling", "tokenizer", "quant", "prune")}
    serve = [getattr(config.serve, name) for name in ("backend", "max_length", "cache_dtype")]
    return json.dumps(
        [models, config.model.dtype, config.model.param_dtype, config.seed, serve, sections], sort_keys=True
    )
