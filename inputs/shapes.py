"""The few shapes that microbatches are padded to. Each shape costs a compilation, and padding costs arithmetic."""

import functools
import math
from collections.abc import Iterable

from .packing import TARGETS_PER_TOKEN, RowShape

_SPARE_HALVINGS = 5  # the smallest spare shape has 1/32 of a full row
_COST_OF_A_SHAPE = 0.02  # a further shape must save this share of the sample's tokens to be worth compiling


def full_shape(tokens: int, multiple: int) -> RowShape:
    """Returns the shape that holds any row of `tokens` tokens, with its sizes rounded up to a `multiple`."""
    tokens = multiple * math.ceil(tokens / multiple)
    return RowShape(tokens=tokens, slots=tokens, targets=TARGETS_PER_TOKEN * tokens)


class ShapeBuckets:
    """At most `count` shapes that are fitted to a sample of microbatches, and spare shapes for any outliers.

    The spare shapes are a full row of `row_tokens`, half of one, a quarter, and so on. Only those that a microbatch
    needs are ever compiled.
    """

    def __init__(
        self, sample: Iterable[RowShape], count: int, row_tokens: int, multiple: int, share_prefixes: bool = True
    ):
        def rounded_up(shape: RowShape) -> RowShape:
            return RowShape._make(multiple * max(1, math.ceil(size / multiple)) for size in shape)

        self.fitted = _fit_buckets(sorted(map(rounded_up, sample)), count)
        self._spare = []
        for halvings in range(_SPARE_HALVINGS, -1, -1):
            shape = full_shape(math.ceil(row_tokens / 2**halvings), multiple)
            self._spare.append(shape if share_prefixes else shape._replace(targets=shape.tokens))

    def choose(self, min_shape: RowShape) -> RowShape:
        """Returns the smallest fitted shape that holds `min_shape`, or else the smallest spare one that does."""
        shape = next((shape for shape in self.fitted + self._spare if shape.holds(min_shape)), self._spare[-1])
        while shape.targets < min_shape.targets:  # one piece of a row may have most of the row's targets
            shape = shape._replace(targets=2 * shape.targets)
        return shape


def _fit_buckets(sample: list[RowShape], count: int) -> list[RowShape]:
    """Divides the sorted sample into at most `count` buckets with the least padding, and returns a shape for each."""
    size = len(sample)
    possible_ends = [end for end in range(1, size + 1) if end == size or sample[end].tokens > sample[end - 1].tokens]
    shape_cost = _COST_OF_A_SHAPE * sum(shape.tokens for shape in sample)

    @functools.cache
    def best(start: int, buckets: int) -> tuple[float, tuple[int, ...]]:
        """Returns the least cost of dividing `sample[start:]` into at most so many buckets, and where they end."""
        if start == size:
            return 0, ()
        if buckets == 0:
            return math.inf, ()
        options = []
        for end in possible_ends:
            if end > start:
                cost_of_rest, later_ends = best(end, buckets - 1)
                padded_tokens = (end - start) * sample[end - 1].tokens
                options.append((cost_of_rest + padded_tokens + shape_cost, (end, *later_ends)))
        return min(options)

    _, ends = best(0, count)
    return [RowShape._make(map(max, zip(*sample[:end], strict=True))) for end in ends]
