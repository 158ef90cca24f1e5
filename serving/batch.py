"""Answers a file of requests, one output line for each, in order. Running again continues a job that was stopped."""

import codecs
import collections
import contextlib
import dataclasses
import fcntl
import gzip
import hashlib
import io
import itertools
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from ml_collections import ConfigDict
from tqdm import tqdm

from ..errors import UserError, suggest
from ..inputs.readers import nearest_path, read_json_records
from ..inputs.tokenizer import Tokenizer
from .beam import MAX_WIDTH, beam_search
from .prompts import encode_chat, encode_prompt, encode_text
from .request import FIELDS, MAX_TOP_LOGPROBS, Backend, BadRequest, Sampling, TokenLogprob, Update, check_number
from .scoring import RewardModel, encode_for_reward

_PASSED_ON = ("id", "custom_id")
_CHAT_ONLY = ("tools", "chat_template_kwargs")
_KNOWN = (
    *FIELDS, *_PASSED_ON, *_CHAT_ONLY, "prompt", "messages", "model", "n", "beam_width", "max_completion_tokens",
    "top_logprobs",
)  # fmt: skip
_SCORED = (*_PASSED_ON, *_CHAT_ONLY, "prompt", "messages", "completion")
_SCORED_AT_ONCE = 256  # lines
_MOST_HELD = 4096  # lines that may wait in memory for an earlier one to finish

# Bytes that are no text become a lone surrogate, so that they spoil only their own line.
codecs.register_error("meshlm.mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]
    problem: str = ""  # why it could not be read


def read_rows(file: Path) -> Iterator[Row]:
    """JSON Lines is read as it is needed. JSON whose values span lines is read whole, and must be valid as a whole."""
    try:
        with file.open("rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if (start := data.peek(4)[:4]) in (b"PK\x03\x04", b"PAR1"):
                raise UserError(f"--input: {file} is an archive, a workbook or Parquet. Save it as JSON Lines.")
            text = io.TextIOWrapper(data, json.detect_encoding(start), errors="meshlm.mark")
            stripped = (line.strip().lstrip("\ufeff") for line in text)  # joined files have a BOM at each joint
            lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
            for index, (number, line) in enumerate(lines):
                rows = _parse(f"line {number}", line)
                if index == 0 and rows and rows[0].problem and (line == "{" or line[:2] in ("[", "[{")):
                    data.seek(0)
                    records = read_json_records(str(file), data.read())
                    yield from (_row(each.where.removeprefix(f"{file}, "), each.values) for each in records)
                    return
                yield from rows
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"--input: {file} cannot be unpacked: {error}") from error


def _parse(where: str, line: str) -> list[Row]:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        return [Row(where, {}, f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")]
    except (RecursionError, ValueError):
        return [Row(where, {}, "the JSON is nested too deeply, or has a number that is too long.")]
    if isinstance(value, list) and (not value or isinstance(value[0], dict)):
        return [_row(f"{where}, row {number}", each) for number, each in enumerate(value, 1)]
    return [_row(where, value)]


def _row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(where, {}, f'expected an object such as {{"prompt": "Hello"}}, found {json.dumps(value)[:60]}.')
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        return Row(where, {}, "the text is not valid Unicode. Save the file as UTF-8.")
    except (RecursionError, ValueError):
        return Row(where, {}, "the JSON has NaN or an infinite number, or is nested too deeply.")
    return Row(where, {name: each for name, each in value.items() if each is not None})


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
        fields = {name: self.row.fields[name] for name in _PASSED_ON if name in self.row.fields}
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

    def __init__(self, input: Path, output: Path, config: ConfigDict):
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
        self._input, self._output, self._seed, self._settings = input, output, config.seed, _settings(config)
        self._ahead, self._templated = 2 * (config.serve.max_sequences or 256), config.data.chat_template
        self.total, self.done, self._errors, self._first_error = sum(1 for _ in read_rows(input)), 0, 0, ""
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
        rows = itertools.islice(enumerate(read_rows(self._input)), self.done, None)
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
        rows = itertools.islice(read_rows(self._input), self.done, None)
        with tqdm(total=self.total, initial=self.done, unit="request", mininterval=1) as bar:
            while lines := [_Line(row) for row in itertools.islice(rows, _SCORED_AT_ONCE)]:
                sequences = []
                for line in lines:
                    try:
                        _check_fields(line.row, _SCORED, "a request to a reward model")
                        model.check(tokens := _scored(tokenizer, line.row.fields, self._templated))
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
        _check_fields(row, _KNOWN, "a request")
        prompt = _prompt(backend.tokenizer, row.fields)
        sampling = _sampling(backend.defaults, {"seed": self._seed << 32 | number} | row.fields)
        if row.fields.get("model", self._model) != self._model:
            sampling = dataclasses.replace(sampling, adapter=str(row.fields["model"]))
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
        """Counts the whole lines of the output, and drops a half-written last one."""
        self._file.seek(0)
        rows = read_rows(self._input)
        for text in self._file:
            row = next(rows, None)
            opening = json.dumps({"checksum": self._checksum(row)})[:-1].encode() if row else None
            if opening and text[: len(opening)] == opening[: len(text)]:
                if not text.endswith(b"\n"):
                    self._file.truncate(self._file.tell() - len(text))
                    self._file.seek(0, os.SEEK_END)
                    return
                with contextlib.suppress(ValueError):
                    self._count(json.loads(text))
                    continue
            raise UserError(
                f"--output: line {self.done + 1} of {self._output} was not written for this input, model and"
                " settings. Give another file, or delete this one to start again."
            )


def _settings(config: ConfigDict) -> str:
    """What decides the answers, besides the requests. Weights that were replaced in their folder are another model."""

    def files(source: str) -> Any:
        if not (folder := Path(source).expanduser()).is_dir():
            return source
        weights = (path for pattern in ("*.safetensors", "*.bin", "checkpoints/*") for path in folder.glob(pattern))
        return [str(folder.resolve()), sorted((path.name, int(path.stat().st_mtime)) for path in weights)]

    models = {name: files(source) for name, source in {"": config.model.source, **config.serve.adapters}.items()}
    sections = {name: config[name].to_dict() for name in ("sampling", "tokenizer", "quant", "prune")}
    serve = [config.serve[name] for name in ("backend", "max_length", "cache_dtype")]
    return json.dumps(
        [models, config.model.dtype, config.model.param_dtype, config.seed, serve, sections], sort_keys=True
    )


def _check_fields(row: Row, known: tuple[str, ...], kind: str) -> None:
    if row.problem:
        raise UserError(row.problem)
    for name in row.fields:
        if name not in known:
            raise BadRequest(repr(name[:40]), f"is not a field of {kind}.{suggest(name.lower(), known)}")


def _scored(tokenizer: Tokenizer, fields: dict[str, Any], templated: bool) -> list[int]:
    """A conversation, or a prompt and its completion, gets the ids of training. A prompt alone is taken as it is."""
    tokens = _prompt(tokenizer, fields, add_generation_prompt=False)
    if (completion := fields.get("completion")) is None:
        return tokens
    if "messages" in fields:
        raise BadRequest("completion", "goes with prompt. With messages, the answer is the last of them.")
    if isinstance(fields["prompt"], str):
        if not isinstance(completion, str):
            raise BadRequest("completion", "must be text, as the prompt is.")
        return encode_for_reward(tokenizer, fields["prompt"], completion, templated)
    if isinstance(completion, str):
        return tokens + encode_text(tokenizer, completion, "completion", add_special_tokens=False)
    if not isinstance(completion, list) or not all(type(token) is int for token in completion):
        raise BadRequest("completion", "must be text or a list of token ids.")
    return tokens + completion


def _prompt(tokenizer: Tokenizer, fields: dict[str, Any], **defaults: Any) -> list[int]:
    """`defaults` are for the chat template's variables."""
    if ("prompt" in fields) == ("messages" in fields):
        raise UserError("a request needs either prompt or messages.")
    if "prompt" in fields:
        if extra := [name for name in _CHAT_ONLY if name in fields]:
            raise BadRequest(extra[0], "goes with messages, not with prompt.")
        return encode_prompt(tokenizer, fields["prompt"])
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict) or variables.keys() & {"self", "tokenizer", "messages", "tools"}:
        raise BadRequest("chat_template_kwargs", "must be an object, without self, tokenizer, messages or tools.")
    return encode_chat(tokenizer, fields["messages"], fields.get("tools"), **defaults | variables)


def _sampling(defaults: Sampling, fields: dict[str, Any]) -> Sampling:
    """Takes the names of OpenAI's chat API too: max_completion_tokens, and logprobs=true with top_logprobs."""
    fields = dict(fields)
    if "max_completion_tokens" in fields:
        check_number("max_completion_tokens", limit := fields["max_completion_tokens"], int, 0)
        if fields.setdefault("max_tokens", limit) != limit:
            raise BadRequest("max_completion_tokens", "differs from max_tokens. Give one of them.")
    if "top_logprobs" in fields:
        check_number("top_logprobs", fields["top_logprobs"], int, 0, MAX_TOP_LOGPROBS)
        if fields.get("logprobs") is not True:
            raise BadRequest("top_logprobs", "needs logprobs to be true.")
    if isinstance(fields.get("logprobs"), bool):
        fields["logprobs"] = fields.get("top_logprobs", 0) if fields["logprobs"] else None
    if fields.get("prompt_logprobs") and fields.get("logprobs") is None:
        fields["logprobs"] = 0
    return defaults.updated(fields)
