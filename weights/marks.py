"""Marks by which a later change to a model's files is noticed."""

import hashlib
from pathlib import Path

_SOURCE_FILES = ("*.safetensors", "*.bin", "token*.json", "*.jinja", "*.model", "checkpoints/*/_CHECKPOINT_METADATA")


def mark(path: Path) -> str:
    """A hash of some stretches of each file, since weights are too large to read whole."""
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted(file for pattern in _SOURCE_FILES for file in path.glob(pattern)):
        with file.open("rb") as stream:
            for start in range(0, size := file.stat().st_size, max(size // 16, 2**16)):
                stream.seek(start)
                digest.update(stream.read(2**16))
    return digest.hexdigest()[:16]
