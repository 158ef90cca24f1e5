"""A small frame tokenizer: a frame is cut into square patches, and a patch's code is the nearest entry of a codebook.

The codebook is found by k-means, seeded as in k-means++ (Arthur and Vassilvitskii, 2007). Its entries are rounded to
bytes, so every distance is a whole number that float64 holds exactly, and all machines find the same codes.
"""

import base64
import dataclasses
import json
from pathlib import Path

import numpy as np

from ..errors import UserError

FRAMES_FILE = "frame_tokenizer.json"
_ROUNDS = 20
_BLOCK = 2048  # patches whose distances exist at a time


@dataclasses.dataclass(frozen=True, eq=False)
class FrameTokenizer:
    codebook: np.ndarray  # uint8 [codes, patch, patch, 3]
    size: int  # a frame's side, in pixels
    fps: float

    @classmethod
    def fit(cls, frames: np.ndarray, codes: int, patch: int, fps: float, seed: int) -> "FrameTokenizer":
        """`frames` is uint8 [count, size, size, 3]. With fewer distinct patches than `codes`, each gets its own."""
        rows = _patches(frames, patch)
        distinct, counts = np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_counts=True)
        points = distinct.view(np.uint8).reshape(len(counts), -1).astype(np.float64)
        centres = _spread(points, counts, min(codes, len(points)), np.random.RandomState(seed))
        for _ in range(_ROUNDS):
            nearest, sums = _nearest(points, centres), np.zeros_like(centres)
            np.add.at(sums, nearest, points * counts[:, None])
            members = np.bincount(nearest, counts, len(centres))[:, None]
            before, centres = centres, np.where(members, np.round(sums / np.maximum(members, 1)), centres)
            if np.array_equal(before, centres):
                break
        return cls(centres.astype(np.uint8).reshape(-1, patch, patch, 3), frames.shape[1], fps)

    @classmethod
    def load(cls, file: Path) -> "FrameTokenizer":
        try:
            saved = json.loads(file.read_bytes())
            codebook = np.frombuffer(base64.b64decode(saved["codebook"], validate=True), np.uint8)
            return cls(codebook.reshape(-1, saved["patch"], saved["patch"], 3), saved["size"], saved["fps"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is not a valid frame tokenizer: {error!r}") from error

    def save(self, file: Path) -> None:
        codebook = base64.b64encode(self.codebook.tobytes()).decode()
        file.write_text(json.dumps({"size": self.size, "patch": self.patch, "fps": self.fps, "codebook": codebook}))

    @property
    def patch(self) -> int:
        return self.codebook.shape[1]

    @property
    def frame_codes(self) -> int:
        return (self.size // self.patch) ** 2

    def encode(self, frames: np.ndarray) -> np.ndarray:
        """From uint8 [frames, size, size, 3] to [frames, frame_codes], row by row."""
        centres = self.codebook.reshape(len(self.codebook), -1).astype(np.float64)
        return _nearest(_patches(frames, self.patch), centres).reshape(len(frames), -1)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        side = self.size // self.patch
        return self.codebook[codes.reshape(-1, side, side)].swapaxes(2, 3).reshape(-1, self.size, self.size, 3)

    def psnr(self, frames: np.ndarray) -> float:
        """The peak signal-to-noise ratio of a round trip, in decibels; infinite if nothing is lost."""
        error = np.mean(np.square(self.decode(self.encode(frames)) - frames.astype(np.float32)))
        return float(10 * np.log10(255**2 / error)) if error else np.inf


def _patches(frames: np.ndarray, patch: int) -> np.ndarray:
    side = frames.shape[1] // patch
    return np.ascontiguousarray(
        frames.reshape(-1, side, patch, side, patch, 3).swapaxes(2, 3).reshape(-1, 3 * patch**2)
    )


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    half = np.square(centres).sum(1) / 2
    blocks = (points[start : start + _BLOCK].astype(np.float64) for start in range(0, len(points), _BLOCK))
    return np.concatenate([np.argmin(half - block @ centres.T, 1) for block in blocks])


def _spread(points: np.ndarray, counts: np.ndarray, number: int, random: np.random.RandomState) -> np.ndarray:
    """Each centre is drawn in proportion to the squared distance from those before it."""
    squares, distance, chosen = np.square(points).sum(1), np.full(len(points), 255.0**2 * points.shape[1]), []
    for _ in range(number):
        edges = np.cumsum(counts * distance)
        chosen.append(np.searchsorted(edges, random.random_sample() * edges[-1], "right"))
        distance = np.minimum(distance, squares - 2 * (points @ points[chosen[-1]]) + squares[chosen[-1]])
    return points[chosen]
