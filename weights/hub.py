"""Finds the files of a source, which is a folder, on a disk or in a bucket, or a Hugging Face repository."""

import dataclasses
import fnmatch
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import storage
from ..errors import UserError, suggest


class Unreachable(UserError):
    """The hub does not give us the source: it is gated or missing, or there is no network."""


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    folder: Path  # for a hub repository, the cached snapshot, which fills as files are fetched
    remote: bool
    bucket: Path | None = None  # a Hugging Face folder in a bucket, from which `folder` fills

    def fetch(self, patterns: Sequence[str]) -> list[Path]:
        """The files that match, downloaded first where need be."""
        if self.remote and not all((self.folder / name).is_file() for name in patterns):
            _snapshot(self.name.partition("@")[0], self.folder.name, patterns)
        for file in _matching(self.bucket, patterns) if self.bucket else ():
            if not (self.folder / file.name).exists():
                storage.copy_file(file, self.folder / file.name)
        return _matching(self.folder, patterns)


def locate(source: str, key: str) -> Repository:
    """`key` is the config key that named the source. All files of a hub repository come from one commit."""
    path = storage.path(source, key)
    if storage.is_remote(path):
        return _in_bucket(source, path, key)
    if path.is_dir():
        return Repository(source, path, remote=False)
    if path.exists():
        raise UserError(f"{key}: {source} is a file. Give the folder that holds it.")
    beside_a_folder = "/" in source and path.parent.is_dir()
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", source):
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
        raise UserError(f"{key}: there is no folder {source}.{suggest(str(path), siblings)}")
    name, _, revision = source.partition("@")
    try:
        return Repository(source, _snapshot(name, revision or None, ["tokenizer_config.json"]), True)
    except Unreachable as error:
        hint = suggest(str(path), map(str, path.parent.iterdir())) if beside_a_folder else ""
        raise Unreachable(f"{key}: {source} is not a local folder.{hint} {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{file.parent} has no {file.name}.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return value


def ids_in(config: Mapping[str, Any], name: str) -> list[int]:
    """A field such as eos_token_id may be absent, one id or a list of them."""
    listed = config.get(name)
    return [each for each in (listed if isinstance(listed, list) else [listed]) if each is not None]


def write_json(file: Path, value: Any) -> None:
    storage.write(file, (json.dumps(value, indent=2) + "\n").encode())


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    named = (path for path in storage.children(folder) if any(fnmatch.fnmatch(path.name, each) for each in patterns))
    return [path for path in named if path.is_file()]


def _in_bucket(source: str, path: Path, key: str) -> Repository:
    """Our checkpoints are read where they are. Hugging Face's files are mapped into memory, so they need a disk."""
    if not path.is_dir():
        raise UserError(f"{key}: there is no folder {source}.")
    if (path / "model" / "config.json").exists():
        return Repository(source, path, remote=False)
    repository = Repository(source, storage.scratch(), remote=False, bucket=path)
    repository.fetch(["config.json"])
    return repository


def _snapshot(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    import huggingface_hub  # slow to import, and local folders do without it
    from huggingface_hub import errors, utils

    access = "accept its terms on huggingface.co and run `hf auth login` (or set HF_TOKEN)"
    large = any(pattern.endswith((".safetensors", ".bin")) for pattern in patterns)
    (utils.enable_progress_bars if large else utils.disable_progress_bars)()
    wanted = [*patterns, "config.json"]  # the client warns when nothing matches
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted))
    except errors.GatedRepoError as error:
        raise Unreachable(f"The hub repository {name} is gated: {access}.") from error
    except Exception as error:  # the client lets its transport's errors through
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else str(error).strip().partition("\n")[0]
        raise Unreachable(
            f"The hub did not give {name} ({cause}). Check the name and the network; if it is gated, {access}."
        ) from error
