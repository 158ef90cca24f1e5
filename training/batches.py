"""A step's batch, and the collator that packs, pads and shards examples into one."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import UserError
from ..inputs.examples import Edit, Example, apply_edit
from ..inputs.packing import PackedExamples, PackedRows, Packer, RowShape, field_sizes
from ..inputs.shapes import ShapeBuckets
from ..sharding import Layout
from .means import Means

# An objective's `prepare`: from a step's examples to those that are packed, and to values for each example by name.
Prepare = Callable[[list[Example]], tuple[list[Example], Mapping[str, Any]]]


class Microbatch(NamedTuple):
    """The arrays that the devices compute at one time. "examples" counts those of the whole step."""

    rows: PackedRows
    present: Any  # float32 [examples]: 1 for the examples that are in this microbatch
    reference: Any  # float32 [examples, sequences]: the reference's precomputed log-probabilities, or None
    given: Any = None  # float32 [examples] by name: the values from `Objective.prepare`
    old_log_prob: Any = None  # float32 [rows, targets]: from before the step's first update, if it has several


@dataclasses.dataclass(frozen=True)
class Batch:
    """The data of one step."""

    # The examples' indices in a loaded source. For a stream or a mixture they are just 0, 1, 2, …
    example_indices: list[int]
    data_position: Any = None  # a JSON value that says where the data goes on after this step
    is_last: bool = False  # the run has no further step
    microbatches: Sequence[Microbatch] = ()

    # These sizes are for the throughput metrics.
    lengths: Sequence[int] = ()  # of each sequence, or of each document where documents are joined
    layer_tokens: int = 0  # the tokens that the layers compute, with shared prefixes once and without padding
    head_tokens: int = 0  # the tokens that the head computes, likewise
    padded_tokens: int = 0  # the tokens in the microbatches, with their padding

    # For an on-policy objective, the loader gives only `prompts`. The rollout adds the microbatches and the other two.
    prompts: Sequence[Example] = ()
    rollout_means: Means = dataclasses.field(default_factory=dict)
    completions: Sequence[Mapping[str, Any]] = ()  # as they are written to completions.jsonl


@dataclasses.dataclass(frozen=True)
class BatchFormat:
    """The sizes and shardings of a job's microbatches. The collator and the compiled step both follow it."""

    layout: Layout
    packer: Packer
    batch_size: int  # examples in a training step; an on-policy objective has one for each completion
    sequences: int  # in an example
    max_length: int  # of a sequence
    given: tuple[str, ...]  # the names in `Microbatch.given`
    has_precomputed_reference: bool  # whether `Microbatch.reference` is there

    def fit_shapes(self, needs: Sequence[RowShape], count: int) -> ShapeBuckets:
        """Returns at most `count` padded shapes that waste little on microbatches of the sizes `needs`."""
        multiple = 16 if self.layout.platform == "cpu" else 128
        return ShapeBuckets(needs, count, self.packer.piece_tokens, multiple, self.packer.share_prefixes)

    def worst_shape(self) -> RowShape:
        """Returns the shape of a microbatch in which every sequence has `max_length` tokens and nothing is shared."""
        # The packer keeps an example in one row where it can, and an unforeseen row is padded to a spare shape.
        row_tokens = self.max_length * self.sequences * math.ceil(self.batch_size / self.packer.rows)
        piece_tokens = math.ceil(min(row_tokens, self.packer.row_tokens) / self.packer.pieces_per_row)
        return self.fit_shapes([], 1).choose(RowShape(tokens=piece_tokens, slots=0, targets=0))

    def abstract_microbatch(self, shape: RowShape | None = None) -> Microbatch:
        """Returns the shapes, dtypes and shardings of a microbatch, by default of the largest one."""

        def array(shape: tuple[int, ...], dtype: Any, *axes: str) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self.layout.sharding(shape, axes))

        sizes = field_sizes(shape or self.worst_shape())
        per_example = array((self.batch_size,), jnp.float32)
        return Microbatch(
            rows=PackedRows._make(array((self.packer.pieces, size), jnp.int32, "batch") for size in sizes),
            present=per_example,
            reference=array((self.batch_size, self.sequences), jnp.float32) if self.has_precomputed_reference else None,
            given=dict.fromkeys(self.given, per_example),
        )


@dataclasses.dataclass(frozen=True)
class Collator:
    """Turns a step's examples into microbatches on the devices.

    Every host collates the whole step in the same way, and keeps the rows of its own devices. So the hosts agree on
    the shapes without talking to each other.
    """

    format: BatchFormat
    shapes: ShapeBuckets
    prepare: Prepare
    vocab_size: int  # every token id must be below this
    group_size: int = 1  # this many neighbouring examples share a prompt, and are kept in one row
    seed: int = 0  # of the dropout masks
    edit: Edit | None = None  # the user's `data.edit`
    reference_scores: np.ndarray | None = None  # [examples of the source, sequences], if they were precomputed

    def __call__(self, batch: Batch, examples: list[Example], step: int) -> Batch:
        """Returns `batch` with `examples` as its microbatches. `step` is the number of steps before it."""
        if self.edit:
            examples = apply_edit(self.edit, examples, step, self.format.max_length)
            check_token_ids("data.edit's result", examples, self.vocab_size)
        examples, given = self.prepare(examples)
        given = {name: self._for_each_example(values, len(examples)) for name, values in given.items()}
        salt = np.random.default_rng([self.seed, step]).integers(2**31, dtype=np.int32)

        packed = self.format.packer.pack(examples, self.group_size)
        microbatches = [self._microbatch(each, batch.example_indices, given, salt) for each in packed]
        rows = [row for each in packed for row in each.rows]
        return dataclasses.replace(
            batch,
            microbatches=microbatches,
            lengths=sequence_lengths(examples),
            layer_tokens=sum(len(row.tokens) for row in rows),
            head_tokens=sum(len(row.slot_index) for row in rows),
            padded_tokens=sum(each.rows.tokens.size for each in microbatches),
        )

    def _for_each_example(self, values: Any, count: int) -> np.ndarray:
        """Spreads one value, or `count` of them, over float32 [batch_size]. An epoch's last step may be short."""
        return np.pad(np.broadcast_to(np.float32(values), count), (0, self.format.batch_size - count))

    def _microbatch(self, packed: PackedExamples, indices: list[int], given: Any, salt: Any) -> Microbatch:
        shape = self.shapes.choose(packed.min_shape)
        abstract = self.format.abstract_microbatch(shape)
        present = np.zeros(abstract.present.shape, np.float32)
        present[packed.examples] = 1
        reference = None
        if abstract.reference is not None:
            reference = np.zeros(abstract.reference.shape, np.float32)
            if self.reference_scores is not None:  # they are missing only while they are being computed
                reference[: len(indices)] = self.reference_scores[indices] * present[: len(indices), None]
        rows = packed.padded(shape)
        rows = rows._replace(prefix_hash=rows.prefix_hash ^ salt)  # so that each step has other dropout masks
        on_host = Microbatch(rows=rows, present=present, reference=reference, given=given)
        return jax.tree.map(_to_devices, on_host, abstract)


def _to_devices(array: np.ndarray, abstract: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.make_array_from_callback(array.shape, abstract.sharding, array.__getitem__)


def sequence_lengths(examples: Sequence[Example]) -> list[int]:
    """Returns the length of each sequence, or of each document in a sequence that joins several."""
    lengths: list[int] = []
    for sequence in (sequence for example in examples for sequence in example):
        starts = [0] if sequence.starts is None else sequence.starts
        lengths += np.diff([*starts, len(sequence.tokens)]).tolist()
    return lengths


def check_token_ids(key: str, examples: Sequence[Example], vocab_size: int) -> None:
    """Refuses examples with a token that the model has no embedding for. `key` names their source in the config."""
    largest = max(int(sequence.tokens.max(initial=0)) for example in examples for sequence in example)
    check_largest_id(key, largest, vocab_size)


def check_largest_id(key: str, largest: int, vocab_size: int) -> None:
    if largest >= vocab_size:
        raise UserError(
            f"{key} has the token id {largest}, but the model has only {vocab_size} ids. Check tokenizer.source."
        )
