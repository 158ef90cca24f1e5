"""Records whether a reward model was trained on plain text or through its chat template.

A run has that in its config, and an export in a file of its own.
"""

from pathlib import Path

from ..errors import UserError
from .json_files import read_json, write_json
from .model_source import ModelSource

REWARD_INPUT = "reward_input.json"


def trained_with_template(source: ModelSource) -> bool | None:
    """Returns the `data.chat_template` of a reward model's training, or None for a model that another tool wrote."""
    if source.repository is None or not source.arch.scores:
        return None
    if source.is_meshlm_folder and (data := read_json(source.repository.folder / "config.json").get("data")):
        return data["chat_template"]
    if files := source.repository.fetch([REWARD_INPUT]):
        templated = read_json(files[0]).get("chat_template")
        if not isinstance(templated, bool):
            raise UserError(f'{source.name}/{REWARD_INPUT} must hold {{"chat_template": true}} or false.')
        return templated
    return trained_with_template(source.adapter.base) if source.adapter else None


def write_reward_input(source: ModelSource, folder: Path) -> None:
    """Records in an export what its source was trained on, where that is known."""
    templated = trained_with_template(source)
    if templated is not None:
        write_json(folder / REWARD_INPUT, {"chat_template": templated})
