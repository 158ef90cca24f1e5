"""The weights that have a row for each token: giving them another number of rows, and finding untrained ones."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..layers.parameters import Spec
from .derived import FLOAT32
from .mapping import Index, Weights

TOKEN_MATRICES = ("embed.weight", "head.weight")
TOKEN_WEIGHTS = (*TOKEN_MATRICES, "head.bias")
_BLOCK_ROWS = 16384  # that are read at a time
_EQUAL = 0.05  # rows count as equal within this share of a typical row's length


@dataclasses.dataclass(frozen=True)
class Resized:
    """`base` with `size` tokens in place of `stored`. A new token's row is the mean of the stored ones.

    transformers draws it around that mean, with a billionth of the rows' covariance. Without that noise, the row is
    the same on every host, in a reference model, and whenever an adapter's base is opened again.
    """

    base: Weights
    stored: int
    size: int
    _means: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def dtype(self, name: str) -> np.dtype:
        return self.base.dtype(name)

    def read(self, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        if name not in TOKEN_WEIGHTS:
            return self.base.read(name, index, dtype)
        rows, columns = range(self.size)[index[0] if index else slice(None)], index[1:]
        kept = range(rows.start, min(rows.stop, self.stored))
        parts = [self.base.read(name, (slice(kept.start, kept.stop), *columns), dtype)] if kept else []
        if len(kept) == len(rows):
            return parts[0]
        mean = self._mean(name)[columns].astype(dtype)
        return np.concatenate([*parts, np.broadcast_to(mean, (len(rows) - len(kept), *mean.shape))])

    def _mean(self, name: str) -> np.ndarray:
        if name not in self._means:
            sums = [block.sum(0, np.float64) for _, block in _blocks(self.base, name, self.stored)]
            self._means[name] = np.asarray(np.sum(sums, 0) / self.stored).astype(self.dtype(name))
        return self._means[name]


def read_rows(weights: Weights, name: str, ids: Sequence[int]) -> np.ndarray:
    """Returns these rows of a matrix, in float32. Neighbours are read together."""
    runs = np.split(np.array(ids), np.flatnonzero(np.diff(ids) != 1) + 1)
    return np.concatenate([weights.read(name, (slice(int(run[0]), int(run[-1]) + 1),), FLOAT32) for run in runs])


def untrained_tokens(weights: Weights, specs: Mapping[str, Spec], ids: Sequence[int]) -> list[int]:
    """Returns those of `ids` whose row in the embedding or the head is all but zero, or all but equal to another's.

    Tokens that pretraining never saw all get the same gradient in the head and none in the embedding, so weight decay
    leaves them alike. No adapter on the blocks can then make the model write one of them and not the others.
    """
    untrained = np.zeros(len(ids), bool)
    for name in (name for name in TOKEN_MATRICES if name in specs and ids):
        rows, size = read_rows(weights, name, ids), specs[name].shape[0]
        own_squares = np.square(rows).sum(1)
        nearest, total = own_squares, 0.0  # squared distances, which begin with that from zero
        for start, block in _blocks(weights, name, size):
            squares = np.einsum("ij,ij->i", block, block)
            distances = squares[:, None] - 2 * block @ rows.T + own_squares
            others = np.arange(start, start + len(block))[:, None] != np.array(ids)
            nearest = np.minimum(nearest, distances.min(0, where=others, initial=np.inf))
            total += float(squares.sum())
        untrained |= nearest <= _EQUAL**2 * total / size
    return [index for index, found in zip(ids, untrained, strict=True) if found]


def _blocks(weights: Weights, name: str, size: int) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, size, _BLOCK_ROWS):
        yield start, weights.read(name, (slice(start, min(start + _BLOCK_ROWS, size)),), FLOAT32)
