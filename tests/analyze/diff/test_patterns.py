"""Each pattern is named when it fits, through rounding, and none is named for a difference that has no shape."""

import numpy as np
import pytest

from tapreport.analyze.diff.patterns import Case, Others, Side, explain
from tapreport.tap.format.records import Checkpoint

HEADS, WIDTH = 8, 512
RANDOM = np.random.default_rng(100)
ROWS = RANDOM.standard_normal((40, WIDTH))
SIGNS = RANDOM.choice([-0.25, 0.25], (WIDTH, 16))


def named(edit, rows=12, noise=0.01, exact=True, name="L3.attn.q", tp=4, seed=0):
    good = ROWS[:rows]
    bad = edit(good * (1 + noise * np.random.default_rng(seed).standard_normal(good.shape)))
    sides = [Side.of(each, shards=tp) for each in (good, bad)]
    if not exact:
        sides = [Side(side.values @ SIGNS, side.norms, side.peaks, side.nonfinite) for side in sides]
    others = Others(ROWS if exact else ROWS @ SIGNS, lambda at: ("other", at))
    return explain(Case(Checkpoint(name, heads=HEADS), *sides, np.full(rows, noise), exact, tp, others))


def within(start, end, factor):
    return lambda x: x * np.where((np.arange(WIDTH) >= start) & (np.arange(WIDTH) < end), factor, 1)


def by_head(x):
    return np.roll(x.reshape(len(x), HEADS, -1), WIDTH // HEADS // 2, 2).reshape(x.shape)


# The edit, then its name from full vectors and from sketches, and words of the former's sentence.
EDITS = [
    (lambda x: x * 1.25, "scaled", "scaled", "by 1.25."),
    (lambda x: -x, "scaled", "scaled", "by -1."),
    (lambda x: x * 4, "scaled", "scaled", "the TP size"),
    (lambda x: x / 4, "scaled", "scaled", "one over the TP size"),
    (lambda x: x * 0, "zeroed", "zeroed", "zeroed"),
    (lambda x: x + 0.5, "offset", "offset", "by 0.5 in every element"),
    (lambda x: x + ROWS[-1] / 2, "offset", "offset", "the same vector"),
    (within(7, 9, np.inf), "nonfinite", "nonfinite", "2 NaN or infinite values"),
    (lambda x: np.roll(x, WIDTH // 2, 1), "swapped_halves", "permuted", "two halves"),
    (by_head, "swapped_halves", "permuted", "each head"),
    (lambda x: x[:, ::-1], "permuted", "permuted", "another order"),
    (within(128, 192, 0), "one_head", None, "head 2 of 8. It is zeroed"),
    (within(128, 256, 3), "one_shard", None, "shard 1 of 4. It is scaled by 3"),
    (lambda x: ROWS[20 : 20 + len(x)], "other_row", "other_row", "other at position 20"),
]


@pytest.mark.parametrize(("edit", "exactly", "sketched", "words"), EDITS)
def test_patterns(edit, exactly, sketched, words):
    found = named(edit)
    assert (found.name, words in found.sentence) == (exactly, True), found
    assert getattr(named(edit, exact=False), "name", None) == sketched


def test_scaled_logits_are_a_temperature():
    assert named(lambda x: x / 0.7, name="logits").facts["temperature"] == pytest.approx(0.7, abs=0.002)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("rows", [1, 3, 12])
@pytest.mark.parametrize("noise", [1e-4, 0.04])
def test_shapeless_differences_get_no_name(exact, rows, noise):
    for seed in range(1, 30):
        junk = np.random.default_rng([seed, 1]).standard_normal((rows, WIDTH))
        for edit in (lambda x, j=junk: x + 0.4 * j, lambda x, j=junk: j, lambda x, j=junk: j / 1000):
            assert named(edit, rows, noise, exact, "L3.mlp.out", seed=seed) is None
