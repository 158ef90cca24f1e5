"""Finds the files of a source, which is a folder, on a disk or in a bucket, or a Hugging Face repository.

Files are asked for by name, as transformers asks for them, because many mirrors of the hub serve no listings.
"""

import dataclasses
import errno
import logging
import re
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from .. import storage
from ..errors import UserError, suggest

_Result = TypeVar("_Result")
_PARALLEL_REQUESTS = 8
# A model, an adapter or a tokenizer has one of these. The first that the hub gives tells which commit a branch is at.
_FIRST_FILES = (
    "config.json",
    "adapter_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
)
_GET_ACCESS = "accept its terms on huggingface.co and run `hf auth login` (or set HF_TOKEN)"

log = logging.getLogger(__name__)


class Unreachable(UserError):
    """The hub does not give the source: it is gated or missing, or there is no network."""


@dataclasses.dataclass(frozen=True)
class Repository:
    """The files of one source. Those on the hub or in a bucket are fetched into `folder` when they are asked for."""

    name: str  # as the user gave it
    folder: Path  # for a hub repository, the cached snapshot of one commit, which fills as files are fetched
    on_hub: bool
    bucket: Path | None = None  # a Hugging Face folder in a bucket, from which files are copied to `folder`
    hub_failure: str = ""  # why the hub did not answer, if it did not; only the cached files can then be used

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Returns those of the named files that the repository has, after downloading any that are not here yet."""
        if wanted := self._not_fetched(names):
            if self.on_hub:
                _show_progress(any(name.endswith((".safetensors", ".bin")) for name in wanted))
            _in_parallel(self._download, wanted)
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    def download_sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Returns the bytes that `fetch` would download for each of the named files that the repository has."""
        wanted = self._not_fetched(names)
        sizes = dict(zip(wanted, _in_parallel(self._download_size, wanted), strict=True))
        fetched = {name: 0 for name in names if (self.folder / name).is_file()}
        return fetched | {name: size for name, size in sizes.items() if size is not None}

    def missing(self, message: str) -> UserError:
        """Returns the error for a file that is needed and was not found. `message` says which."""
        if self.hub_failure:
            return Unreachable(f"The cached copy of {self.name} is not complete. {self.hub_failure}")
        return Unreachable(message) if self.on_hub or self.bucket else UserError(message)

    @property
    def hub_id(self) -> str:
        return self.name.partition("@")[0]

    def _not_fetched(self, names: Sequence[str]) -> list[str]:
        """Returns the names that are worth asking the hub or the bucket for."""
        if self.hub_failure or not (self.on_hub or self.bucket):
            return []
        wanted = [name for name in dict.fromkeys(names) if not (self.folder / name).is_file()]
        if self.on_hub:
            from huggingface_hub import try_to_load_from_cache

            # The client remembers which files a commit lacks, and gives None where it does not know.
            commit = self.folder.name
            return [name for name in wanted if try_to_load_from_cache(self.hub_id, name, revision=commit) is None]
        return wanted

    def _download(self, name: str) -> None:
        if self.bucket is None:
            _download_from_hub(self.hub_id, name, revision=self.folder.name)
        elif (self.bucket / name).is_file():
            storage.copy_file(self.bucket / name, self.folder / name)

    def _download_size(self, name: str) -> int | None:
        if self.bucket:
            file: Any = self.bucket / name  # an etils path, whose `stat` has other fields than pathlib's
            return file.stat().length if file.is_file() else None
        metadata = _hub_metadata(self.hub_id, name, revision=self.folder.name)
        if metadata is None:
            return None
        # The cache keeps contents by their hash, so a file that an earlier commit shares is not downloaded again.
        if metadata.etag and (self.folder.parent.parent / "blobs" / metadata.etag).is_file():
            return 0
        return metadata.size or 0


def locate(source: str, key: str) -> Repository:
    """Returns the repository of a folder or a hub id. `key` is the config key that named the source.

    All files of a hub repository come from one commit.
    """
    path = storage.path(source, key)
    if storage.is_remote(path):
        return _locate_in_bucket(source, path, key)
    if path.is_dir():
        return Repository(source, path, on_hub=False)
    if path.exists():
        raise UserError(f"{key}: {source} is a file. Give the folder that holds it.")
    parent_exists = "/" in source and path.parent.is_dir()
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", source):
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
        raise UserError(f"{key}: there is no folder {source}.{suggest(str(path), siblings)}")
    try:
        return _locate_on_hub(source)
    except Unreachable as error:
        hint = suggest(str(path), map(str, path.parent.iterdir())) if parent_exists else ""
        raise Unreachable(f"{key}: {source} is not a local folder.{hint} {error}") from error


def _locate_in_bucket(source: str, path: Path, key: str) -> Repository:
    """Returns the repository of a folder in a bucket.

    meshlm's checkpoints are read where they are. Hugging Face's files are mapped into memory, so they need a disk.
    """
    if not path.is_dir():
        raise UserError(f"{key}: there is no folder {source}.")
    if (path / "model" / "config.json").exists():
        return Repository(source, path, on_hub=False)
    repository = Repository(source, storage.scratch(), on_hub=False, bucket=path)
    repository.fetch(["config.json"])
    return repository


def _locate_on_hub(source: str) -> Repository:
    """Returns the repository at the commit that its revision names now, or else at the one that the cache has."""
    import huggingface_hub  # slow to import, and local folders do without it

    hub_id, _, revision = source.partition("@")
    revision = revision or "main"
    _show_progress(False)
    try:
        for name in _FIRST_FILES:
            # A download hides a failure behind a cached copy, so the metadata is asked for first. The download is by
            # the branch's name, since that makes the client record its commit for later use without a network.
            if _hub_metadata(hub_id, name, revision) and (file := _download_from_hub(hub_id, name, revision)):
                return Repository(source, file.parent, on_hub=True)
        raise _not_given(hub_id, "HTTP 404")
    except Unreachable as failure:
        if isinstance(failure.__cause__, huggingface_hub.errors.HFValidationError):  # no cache can have such a name
            raise
        for name in _FIRST_FILES:
            cached = huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision)
            if isinstance(cached, str):
                if not huggingface_hub.constants.HF_HUB_OFFLINE:
                    log.warning("The hub does not give %s, so its cached copy is used.", source)
                return Repository(source, Path(cached).parent, on_hub=True, hub_failure=str(failure))
        raise


def _hub_metadata(hub_id: str, name: str, revision: str) -> Any:
    """Returns the client's `HfFileMetadata` from a HEAD request, or None if there is no such file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    return _ask_hub(hub_id, lambda: get_hf_file_metadata(hf_hub_url(hub_id, name, revision=revision)))


def _download_from_hub(hub_id: str, name: str, revision: str) -> Path | None:
    """Returns the file's place in the cache, or None if there is no such file."""
    from huggingface_hub import hf_hub_download

    return _ask_hub(hub_id, lambda: Path(hf_hub_download(hub_id, name, revision=revision)))


def _ask_hub(hub_id: str, request: Callable[[], _Result]) -> _Result | None:
    """Returns the request's result, or None for a file that does not exist. Any other failure is an error."""
    from huggingface_hub import constants, errors

    try:
        return request()
    except errors.GatedRepoError as error:
        raise Unreachable(f"The hub repository {hub_id} is gated: {_GET_ACCESS}.") from error
    except Exception as error:  # the client lets its transport's errors through
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise UserError(
                f"{hub_id} cannot be downloaded into {constants.HF_HUB_CACHE} ({error.strerror}). Set HF_HOME to a"
                " folder on a disk with room."
            ) from error
        responses = (getattr(failure, "response", None) for failure in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        # A mirror's 404 may lack the header by which the client tells a missing file from other failures.
        if status == 404 and not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            return None
        raise _not_given(hub_id, f"HTTP {status}" if status else str(error).strip().partition("\n")[0]) from error


def _not_given(hub_id: str, cause: str) -> Unreachable:
    return Unreachable(
        f"The hub did not give {hub_id} ({cause}). Check the name and the network; if it is gated, {_GET_ACCESS}."
    )


def _show_progress(shown: bool) -> None:
    from huggingface_hub import constants, utils

    if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:  # the user's own setting wins, and the client would warn of it
        (utils.enable_progress_bars if shown else utils.disable_progress_bars)()


def _in_parallel(function: Callable[[str], _Result], names: Sequence[str]) -> list[_Result]:
    """Returns `function` of each name. This pool's threads are daemons; an executor's would hold up Ctrl-C."""
    if not names:
        return []
    with ThreadPool(min(len(names), _PARALLEL_REQUESTS)) as pool:
        return list(pool.imap(function, names))
