"""Splits off held-out rows by a hash of their content, so that copies of a row are always on the same side."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from .readers.column_names import CONTENT_COLUMNS
from .readers.records import is_blank


def is_held_out(content: bytes, share: float) -> bool:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) < share * 2**64


def content_of(values: Mapping[str, Any], names: Collection[str]) -> bytes:
    """Returns what a row says, without its id, its source and the like, in which copies differ.

    `names` are the user's own columns, in lower case. Neither the columns' names nor the file's format count.
    """
    filled = [(str(name).strip().lower(), value) for name, value in values.items() if not is_blank(value)]
    known = [value for name, value in filled if name in CONTENT_COLUMNS or name in names]
    texts = (
        json.dumps(value, sort_keys=True, default=_plain) if isinstance(value, list | dict) else str(value).strip()
        for value in known or [value for _, value in filled]
    )
    return json.dumps(sorted(texts)).encode()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
