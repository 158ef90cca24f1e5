"""Splits off held-out rows by a hash of their content, so that copies of a row are always on the same side."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from .readers.column_names import CONTENT_COLUMNS
from .readers.records import is_blank


def is_held_out(content: bytes, share: float) -> bool:
    """Returns whether a row with this content is held out, which is so for about `share` of all contents."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) < share * 2**64


def content_of(values: Mapping[str, Any], names: Collection[str]) -> bytes:
    """Returns what a row says, without its id, its source and other such columns in which copies of it may differ.

    `names` are the columns that `data.columns` names, in lower case. Neither the columns' names nor the file's format
    changes the result.
    """
    filled = [(str(name).strip().lower(), value) for name, value in values.items() if not is_blank(value)]
    content = [value for name, value in filled if name in CONTENT_COLUMNS or name in names]
    texts = (
        json.dumps(value, sort_keys=True, default=_as_json_value)
        if isinstance(value, list | dict)
        else str(value).strip()
        for value in content or [value for _, value in filled]
    )
    return json.dumps(sorted(texts)).encode()


def _as_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
