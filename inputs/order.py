"""Which examples make up each step: a function of the data's size, the seed and the step, and of nothing else."""

import dataclasses
import math

import grain


@dataclasses.dataclass(frozen=True)
class Order:
    """Every epoch uses each example once, so its last batch may be short."""

    examples: int
    batch_size: int
    seed: int | None = None  # None keeps the data's order

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def batches(self) -> grain.MapDataset[list[int]]:
        """An endless data set whose element N holds the example numbers of step N + 1."""
        numbers = grain.MapDataset.range(self.examples)
        if self.seed is not None:
            numbers = numbers.shuffle(self.seed)
        return numbers.batch(self.batch_size, batch_fn=list).repeat()
