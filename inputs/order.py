"""Chooses each step's examples, as a function of the data's size, the seed and the step, and of nothing else."""

import dataclasses
import math

import grain


@dataclasses.dataclass(frozen=True)
class ExampleOrder:
    """The order of a loaded source. Every epoch uses each example once, so its last batch may be short."""

    examples: int  # how many the source has
    batch_size: int
    seed: int | None = None  # None keeps the data's order

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def batches(self) -> grain.MapDataset[list[int]]:
        """Returns an endless data set whose element N holds the indices of the examples of step N + 1."""
        indices = grain.MapDataset.range(self.examples)
        if self.seed is not None:
            indices = indices.shuffle(self.seed)
        return indices.batch(self.batch_size, batch_fn=list).repeat()
