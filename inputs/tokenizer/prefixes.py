"""Compares the beginnings of texts, conversations and lists of token ids."""

from collections.abc import Sequence
from typing import Any


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the number of leading items that two sequences have in common."""
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    # A binary search, because comparing slices is far quicker than comparing item by item in Python.
    # The sequences agree before `low`, and differ somewhere before `high`.
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low
