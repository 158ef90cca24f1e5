"""A model's arithmetic, counted from its shapes. (The compiler's count has a scanned layer only once.)"""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from ...layers.architecture import Architecture
from ...layers.decoder import Decoder
from ...layers.parameters import Spec, specs
from ..program import Program


class Forward(NamedTuple):
    """The FLOPs of one sequence's forward pass."""

    dense: int  # the layers' matrices; of the experts, those that a token goes through
    attention: int  # the pairs of tokens that see each other
    head: int


class FlopCounter:
    """Forward and backward, and a resident reference's forward. Recomputation is left out, as MFU requires."""

    def __init__(self, program: Program):
        model, specs = program.policy.model, program.policy.weight_plan.specs(program.policy.model)
        # The forward pass and the inputs' gradient go through all matrices, and their own gradient if they train.
        whole, own = forward(model, 1, specs), forward(model, 1, specs, program.abstract_state.params)
        self._dense, self._head, self._attends = (
            2 * whole.dense + own.dense,
            2 * whole.head + own.head,
            [model.arch] * 3,
        )
        if program.reference and not program.precomputes_reference:
            dense, _, head = forward(program.reference.model, 1)
            self._dense, self._head = self._dense + dense, self._head + head
            self._attends.append(program.reference.model.arch)

    def __call__(self, lengths: Sequence[int], tokens: int | None = None, slots: int | None = None) -> int:
        """For sequences of these lengths, of which the layers compute `tokens` and the head `slots`; by default all."""
        total = sum(lengths)
        tokens, attention = (
            total if tokens is None else tokens,
            sum(_attention(arch, lengths) for arch in self._attends),
        )
        return tokens * self._dense + attention * tokens // total + (total if slots is None else slots) * self._head


def flops_per_sequence(program: Program, length: int) -> int:
    return FlopCounter(program)([length])


def reference_flops(program: Program, length: int) -> int:
    return (
        sum(forward(program.reference.model, length)) if program.reference and not program.precomputes_reference else 0
    )


def forward(
    model: Decoder, length: int, every: dict[str, Spec] | None = None, only: Container[str] | None = None
) -> Forward:
    """With an adapter's weights if `every` has them, and of the matrices `only` those."""
    arch = model.arch
    counted = {name: spec for name, spec in specs(every or model).items() if only is None or name in only}
    sizes = {name: math.prod(spec.shape) for name, spec in counted.items() if spec.is_matrix and "blocks." in name}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    weights = sum(sizes.values()) - routed + (routed * arch.experts.active // arch.experts.count if arch.experts else 0)
    head = arch.vocab_size * arch.hidden_size * (("embed.weight" if arch.tied else "head.weight") in counted)
    return Forward(2 * length * weights, _attention(arch, [length]), 2 * length * head)


def _attention(arch: Architecture, lengths: Sequence[int]) -> int:
    windows, pairs = Counter(arch.windows[layer % len(arch.windows)] for layer in range(arch.num_layers)), 0
    for window, layers in windows.items():
        seen = np.minimum(lengths, window or max(lengths))
        pairs += layers * int(np.sum(seen * np.array(lengths) - seen * (seen - 1) // 2))
    return 4 * pairs * arch.num_heads * arch.head_dim
