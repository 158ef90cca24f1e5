import numpy as np
import pytest

from meshlm.inputs.examples import TokenSequence
from meshlm.inputs.order import ExampleOrder
from meshlm.inputs.packing import Packer, RowShape
from meshlm.inputs.shapes import ShapeBuckets, full_shape


def sequence(tokens, prompt):
    return TokenSequence(np.array(tokens, np.int32), np.arange(len(tokens)) >= prompt)


def random_pairs(rng, count, longest=24):
    """From three token ids, so that sequences often begin alike. Some answers are empty."""
    pairs = []
    for _ in range(count):
        prompt = rng.integers(3, size=rng.integers(1, longest // 2))
        answers = [rng.integers(3, size=rng.integers(0, longest // 2)) for _ in range(2)]
        pairs.append(tuple(sequence([*prompt, *answer], len(prompt)) for answer in answers))
    return pairs


def test_a_pair_stores_its_prompt_once():
    pair = (sequence([1, 2, 3, 4, 5, 9], 3), sequence([1, 2, 3, 6, 7, 8, 9], 3))
    (row,) = Packer(1, 16).pack([pair])[0].rows
    assert row.tokens.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert row.position.tolist() == [0, 1, 2, 3, 4, 3, 4, 5]
    assert row.reach.tolist() == [8, 8, 8, 5, 5, 8, 8, 8]
    assert (len(row.slot_index), len(row.target_token)) == (6, 7)  # the prompt's last token predicts twice
    assert Packer(1, 16, share_prefixes=False).pack([pair])[0].min_shape.tokens == 11


@pytest.mark.parametrize(("rows", "tokens"), [(1, 48), (1, 1000), (2, 24), (4, 24), (3, 70)])
@pytest.mark.parametrize("share", [True, False])
def test_every_target_sees_exactly_its_own_past(rows, tokens, share):
    for seed in range(10):
        pairs = random_pairs(np.random.default_rng(seed), 11)
        found = []
        microbatches = Packer(rows, tokens, share).pack(pairs)
        for microbatch in microbatches:
            assert full_shape(tokens, 1).holds(microbatch.min_shape)
            for row in map(microbatch.rows[0]._make, zip(*microbatch.padded(full_shape(tokens, 1)), strict=True)):
                for slot, token, number in zip(row.target_slot, row.target_token, row.target_sequence, strict=True):
                    if number >= 0:
                        query = row.slot_index[slot]
                        seen = [key for key in range(query + 1) if query < row.reach[key]]
                        assert row.position[seen].tolist() == list(range(len(seen)))
                        assert number // 2 in microbatch.examples
                        found.append((number, *row.tokens[seen], token))
        wanted = [
            (number, *each.tokens[: end + 1])
            for number, each in enumerate(each for pair in pairs for each in pair)
            for end in np.flatnonzero(each.trained)
        ]
        assert sorted(found) == sorted(wanted)
        assert sorted(place for microbatch in microbatches for place in microbatch.examples) == list(range(11))


def test_sequences_with_other_rope_frequencies_share_nothing():
    pair = (sequence([1, 2, 3, 4], 2), sequence([1, 2, 3, 4, 5, 6], 2))
    (row,) = Packer(1, 16, rope_length=lambda length: max(length, 5)).pack([pair])[0].rows
    assert row.rope_length.tolist() == [5] * 3 + [6] * 5


def test_shapes_follow_the_sample_and_still_hold_an_outlier():
    sample = [RowShape(tokens, 20, 30) for tokens in [100] * 5 + [200] * 5 + [390, 400]]
    shapes = ShapeBuckets(sample, 3, 2048, 16)
    assert [shape.tokens for shape in shapes.fitted] == [112, 208, 400]
    assert [shape.tokens for shape in ShapeBuckets(sample, 1, 2048, 16).fitted] == [400]
    assert shapes.choose(RowShape(150, 20, 30)).tokens == 208
    assert shapes.choose(RowShape(401, 20, 30)).tokens == 512
    assert shapes.choose(RowShape(2048, 2048, 4096)).tokens == 2048


def test_each_epoch_uses_every_example_once_in_a_new_order():
    def epochs(seed):
        batches = ExampleOrder(10, 4, seed).batches()
        return [[number for step in range(3) for number in batches[3 * epoch + step]] for epoch in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert epochs(0) == [first, second] != epochs(1)
    assert epochs(None) == [list(range(10))] * 2


def test_many_short_rows_are_spread_in_a_few_tries(monkeypatch):
    """Their common beginnings are mostly lost when they are spread, so the first guess at the microbatches is low."""
    rng, tries, spread = np.random.default_rng(0), [], Packer._spread
    monkeypatch.setattr(Packer, "_spread", lambda *arguments: tries.append(arguments[-1]) or spread(*arguments))
    examples = [(sequence(rng.integers(3, size=9), 7),) for _ in range(2000)]
    microbatches = Packer(1, 32).pack(examples)
    assert sorted(place for each in microbatches for place in each.examples) == list(range(2000))
    assert len(tries) <= 6 and tries[-1] > 3 * tries[0]
