"""Reads and writes the JSON files of a model or run folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import storage
from ..errors import UserError


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in `file`. A missing or malformed file is a `UserError` that names it."""
    try:
        value = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{file.parent} has no {file.name}.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return value


def write_json(file: Path, value: Any) -> None:
    storage.write(file, (json.dumps(value, indent=2) + "\n").encode())


def token_ids_in(config: Mapping[str, Any], name: str) -> list[int]:
    """Returns a field such as eos_token_id as a list. In the config it may be absent, one id or a list of ids."""
    value = config.get(name)
    ids = value if isinstance(value, list) else [value]
    return [token_id for token_id in ids if token_id is not None]
