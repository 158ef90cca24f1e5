"""A small frame tokenizer: a frame is cut into square patches, and a patch's code is the nearest entry of a codebook.

The codebook is found by k-means, seeded as in k-means++ (Arthur and Vassilvitskii, 2007). Its entries are rounded to
bytes, so every distance is a whole number that float64 holds exactly, and all machines find the same codes.
"""

import base64
import dataclasses
import json

import numpy as np

from ..errors import UserError
from ..inputs.tokenizer.tokenizer import FRAME_TOKENIZER_FILE, Tokenizer

_KMEANS_ITERATIONS = 20
_BLOCK_PATCHES = 2048  # the patches whose distances to all centres are in memory at a time


@dataclasses.dataclass(frozen=True, eq=False)
class FrameTokenizer:
    """Turns frames into codes, one for each patch, and codes back into frames."""

    codebook: np.ndarray  # uint8 [codes, patch, patch, 3]
    size: int  # a frame's side, in pixels
    fps: float

    @classmethod
    def fit(cls, frames: np.ndarray, codes: int, patch: int, fps: float, seed: int) -> "FrameTokenizer":
        """Returns a tokenizer with a codebook of `codes` entries that is fitted to uint8 [frames, size, size, 3].

        If the frames have fewer distinct patches than that, each of them gets a code of its own.
        """
        patches = _patches(frames, patch)
        # Each patch is viewed as one opaque value, since `np.unique` is slow along an axis.
        distinct, counts = np.unique(patches.view(f"V{patches.shape[1]}").ravel(), return_counts=True)
        points = distinct.view(np.uint8).reshape(len(counts), -1).astype(np.float64)
        centres = _kmeans_plus_plus(points, counts, min(codes, len(points)), np.random.RandomState(seed))
        for _ in range(_KMEANS_ITERATIONS):
            nearest = _nearest(points, centres)
            sums = np.zeros_like(centres)
            np.add.at(sums, nearest, points * counts[:, None])
            members = np.bincount(nearest, weights=counts, minlength=len(centres))[:, None]
            means = np.where(members, np.round(sums / np.maximum(members, 1)), centres)
            if np.array_equal(means, centres):
                break
            centres = means
        return cls(codebook=centres.astype(np.uint8).reshape(-1, patch, patch, 3), size=frames.shape[1], fps=fps)

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "FrameTokenizer | None":
        """Returns the frame tokenizer that a text tokenizer carries, or None if it carries none."""
        if tokenizer.frame_tokenizer_json is None:
            return None
        try:
            saved = json.loads(tokenizer.frame_tokenizer_json)
            codebook = np.frombuffer(base64.b64decode(saved["codebook"], validate=True), np.uint8)
            patch = saved["patch"]
            return cls(codebook=codebook.reshape(-1, patch, patch, 3), size=saved["size"], fps=saved["fps"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The model's {FRAME_TOKENIZER_FILE} is not a valid frame tokenizer: {error!r}. Restore that file from"
                " the run that trained the model."
            ) from error

    def to_json(self) -> bytes:
        """Returns the contents of this tokenizer's file, for `Tokenizer.with_frame_tokenizer`."""
        codebook = base64.b64encode(self.codebook.tobytes()).decode()
        return json.dumps({"size": self.size, "patch": self.patch, "fps": self.fps, "codebook": codebook}).encode()

    @property
    def patch(self) -> int:
        """The side of a patch, in pixels."""
        return self.codebook.shape[1]

    @property
    def frame_codes(self) -> int:
        """The number of codes in one frame."""
        return (self.size // self.patch) ** 2

    def encode(self, frames: np.ndarray) -> np.ndarray:
        """Returns the codes [frames, frame_codes] of uint8 [frames, size, size, 3], with the patches row by row."""
        centres = self.codebook.reshape(len(self.codebook), -1).astype(np.float64)
        return _nearest(_patches(frames, self.patch), centres).reshape(len(frames), -1)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Returns uint8 [frames, size, size, 3] for the codes [frames, frame_codes]."""
        side = self.size // self.patch
        return self.codebook[codes.reshape(-1, side, side)].swapaxes(2, 3).reshape(-1, self.size, self.size, 3)

    def psnr(self, frames: np.ndarray) -> float:
        """Returns the peak signal-to-noise ratio of a round trip, in decibels. It is infinite if nothing is lost."""
        error = np.mean(np.square(self.decode(self.encode(frames)) - frames.astype(np.float32)))
        return float(10 * np.log10(255**2 / error)) if error else np.inf


def _patches(frames: np.ndarray, patch: int) -> np.ndarray:
    """Returns [patches, patch × patch × 3] for the frames [frames, size, size, 3]."""
    side = frames.shape[1] // patch
    return np.ascontiguousarray(
        frames.reshape(-1, side, patch, side, patch, 3).swapaxes(2, 3).reshape(-1, 3 * patch**2)
    )


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Returns [points]: the index of each point's nearest centre, the one with the least |centre|²/2 − point·centre."""
    half_squares = np.square(centres).sum(1) / 2
    blocks = (
        points[start : start + _BLOCK_PATCHES].astype(np.float64) for start in range(0, len(points), _BLOCK_PATCHES)
    )
    return np.concatenate([np.argmin(half_squares - block @ centres.T, 1) for block in blocks])


def _kmeans_plus_plus(points: np.ndarray, counts: np.ndarray, number: int, random: np.random.RandomState) -> np.ndarray:
    """Returns `number` of the points as first centres.

    Each is drawn in proportion to its count and to its squared distance from the nearest centre before it.
    """
    squares = np.square(points).sum(1)
    distance = np.full(len(points), 255.0**2 * points.shape[1])
    chosen = []
    for _ in range(number):
        edges = np.cumsum(counts * distance)
        chosen.append(np.searchsorted(edges, random.random_sample() * edges[-1], "right"))
        distance = np.minimum(distance, squares - 2 * (points @ points[chosen[-1]]) + squares[chosen[-1]])
    return points[chosen]
