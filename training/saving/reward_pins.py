"""What a run records of its reward models, so that it is scored by the same ones when it resumes.

Unlike the model and the reference, they are not copied into the run folder, and every start reads them again.
"""

import dataclasses
from typing import Any

from ...weights import file_fingerprints
from ...weights.model_source import ModelSource
from ...weights.reward_input import REWARD_INPUT
from ...weights.sources import open_source

# A reward model as config.json stores it: its "name" in the config, its `ModelSource.identity`, the "commits" of it and
# of any base on the hub, and the fingerprint of its files under "mark".
Pin = dict[str, Any]
_CONFIG_FILES = ("config.json", "adapter_config.json", REWARD_INPUT)


def open_pinned(key: str, name: str, pin: Pin | None) -> ModelSource:
    """Opens a reward model. One on the hub is opened at the commit that its name stood for when it was pinned."""
    if pin and pin["name"] == name and pin["commits"][0]:
        return dataclasses.replace(open_source(pin["identity"], key), name=name)
    return open_source(name, key)


def make_pin(source: ModelSource, earlier: Pin | None = None) -> Pin:
    """Returns the record of a reward model. Files that are untouched since `earlier` are not read again."""
    fingerprint = file_fingerprints.fingerprint(files_of(source), earlier["mark"] if earlier else None)
    return {"name": source.name, "identity": source.identity, "commits": _commits(source), "mark": fingerprint}


def difference(key: str, source: ModelSource, pin: Pin) -> str:
    """Returns how the reward model differs from the pinned one, or "" if it is the same, wherever it is now."""
    if _commits(source) == pin["commits"] and file_fingerprints.is_unchanged(files_of(source), pin["mark"]):
        return ""
    if source.identity == pin["identity"]:
        return f"the files of the reward model {source.name} ({key}) have changed"
    return f"the reward model of {key} was {pin['identity']} and is now {source.identity}"


def version(source: ModelSource) -> list[Any]:
    """Returns what all hosts must agree on: the step if the model is a run's, and its commits on the hub."""
    return [source.step, *_commits(source)]


def files_of(source: ModelSource) -> file_fingerprints.Files:
    """Returns the files that decide the scores: weights, tokenizer and settings, and those of an adapter's base."""
    files = dict(source.files)
    repository = source.repository
    if repository and source.is_meshlm_folder:  # a run's own config.json is left out, since each resume writes it anew
        for folder, patterns in (("tokenizer", file_fingerprints.TOKENIZER_FILES), ("model", _CONFIG_FILES)):
            found = file_fingerprints.matching_files(repository.folder / folder, patterns)
            files |= {f"{folder}/{name}": file for name, file in found.items()}
        files |= file_fingerprints.matching_files(repository.folder, [REWARD_INPUT])
    elif repository and not repository.on_hub:
        files |= file_fingerprints.matching_files(repository.bucket or repository.folder, _CONFIG_FILES)
    if source.adapter:
        files |= {f"base/{name}": file for name, file in files_of(source.adapter.base).items()}
    return files


def without_sources(rewards: list[Any]) -> list[Any]:
    """Returns `objective.rewards` with a placeholder for each reward model's source."""
    return [
        entry | {"model": "MODEL"} if isinstance(entry, dict) and entry.get("model") else entry for entry in rewards
    ]


def _commits(source: ModelSource) -> list[str | None]:
    """Returns the commit of the source and of any base, with None for one that is not on the hub."""
    commit = source.repository.folder.name if source.repository and source.repository.on_hub else None
    return [commit, *_commits(source.adapter.base)] if source.adapter else [commit]
