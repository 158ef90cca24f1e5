"""Clips of one coloured shape that crosses a black frame, with captions such as "a red ball moves left"."""

import itertools
import json
import os
import random
import tempfile
from pathlib import Path

import numpy as np

from meshlm.video.files import import_av, write_video

SIZE, FRAMES, FPS = 32, 6, 4.0
COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (60, 90, 250)}
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # rows, columns
_SIDE, _SPEED = 8, 4  # pixels, and pixels a frame
SHAPES = {"square": np.ones((_SIDE, _SIDE), bool), "ball": np.hypot(*(np.indices((_SIDE, _SIDE)) - 3.5)) < 4}


def caption(colour: str, shape: str, direction: str) -> str:
    return f"a {colour} {shape} moves {direction}"


def draw(folder: Path) -> None:
    """Writes each of the 936 clips that begin on even pixels and stay in view. `eval.jsonl` holds out 96 of them."""
    rows, room = list[str](), SIZE - _SIDE
    for kind in itertools.product(COLOURS, SHAPES, DIRECTIONS):
        for start in itertools.product(range(0, room + 1, 2), repeat=2):
            corners = start + _SPEED * np.outer(range(FRAMES), DIRECTIONS[kind[2]])
            if corners.min() >= 0 and corners.max() <= room:
                frames = np.zeros((FRAMES, SIZE, SIZE, 3), np.uint8)
                for frame, (top, left) in zip(frames, corners, strict=True):
                    frame[top : top + _SIDE, left : left + _SIDE][SHAPES[kind[1]]] = COLOURS[kind[0]]
                write_video(folder / f"{len(rows)}.mp4", frames, FPS)
                rows.append(json.dumps({"video": f"{len(rows)}.mp4", "caption": caption(*kind)}) + "\n")
    random.Random(0).shuffle(rows)
    (folder / "eval.jsonl").write_text("".join(rows[:96]))
    (folder / "train.jsonl").write_text("".join(rows[96:]))


def cached() -> Path:
    """The clips' folder in the user's cache. They are drawn the first time, which takes seconds."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshlm" / "shapes"
    if not folder.exists():
        import_av()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that the folder is whole or absent
            (drawn := Path(scratch) / "clips").mkdir()
            draw(drawn)
            if not folder.exists():  # another process may have been quicker
                drawn.rename(folder)
    return folder
