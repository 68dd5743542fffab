"""The noise model on distances alone: one request's rows in bfloat16, whose rounding creeps from 0.3% to 3%."""

import numpy as np
import pytest

from tapreport.tap.format.records import Checkpoint
from tapreport.tap.noise.distance import Distances, relative
from tapreport.tap.noise.divergence import DivergenceDetector
from tapreport.tap.noise.floor import ComparedRows, Floor
from tapreport.tap.noise.precision import Precision

ROWS = 24
CHECKPOINTS = [Checkpoint(f"L{layer}.mlp.{edge}", layer) for layer in range(5) for edge in ("in", "out")]


def judge(edits, moe=False):
    """Each edit is some rows, a first checkpoint, and the distances from there on."""
    distances, rng = Distances.unknown((ROWS, len(CHECKPOINTS))), np.random.default_rng(0)
    distances.distance[:] = np.geomspace(0.003, 0.03, len(CHECKPOINTS)) * rng.uniform(0.7, 1.3, (ROWS, 1))
    for rows, first, values in edits:
        distances.distance[rows, first : first + len(values)] = values
    positions = np.arange(ROWS) + 10
    rows = ComparedRows(np.zeros(ROWS, int), positions, positions, np.ones(ROWS, bool), np.zeros(ROWS, bool))
    found = DivergenceDetector(Floor.of(distances, CHECKPOINTS, rows, Precision("bfloat16", moe))).divergences()
    return [(each.checkpoint_index, "fault" if each.certain else "unexplained") for each in found]


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        ((5, 0, []), []),
        ((5, 1, [0.02, 0.12, 0.8, 1.48]), []),  # a healthy row of SmolLM2: it builds up, and dies down
        ((5, 4, [1.48]), [(4, "fault")]),
        ((5, 2, [np.inf]), [(2, "fault")]),
        ((5, 5, [0.3] * 5), [(5, "fault")]),
        ((5, 5, [0.1] * 5), [(5, "unexplained")]),
        ((slice(5, None), 5, [0.07] * 5), [(5, "fault")]),
        ((5, 5, [0.05] * 5), []),
    ],
)
def test_a_request_is_judged_by_its_jump_and_its_run_of_rows(edit, found):
    assert judge([edit]) == found


def test_a_flipped_route_hits_isolated_rows():
    assert "fault" not in dict(judge([([5, 17], 5, [0.3] * 5)], moe=True)).values()
    assert judge([(slice(5, None), 5, [0.3] * 5)], moe=True) == [(5, "fault")]


def test_in_float32_an_indexer_loosens_nothing_before_it():
    checkpoints = [Checkpoint(name, int(name[1])) for name in ("L0.kv", "L1.kv", "L2.idx.kv", "L3.kv")]
    reached = Precision("float32", moe=True, has_indexer=True).after_a_router(checkpoints)
    assert reached.tolist() == [False, False, True, True]
    assert Precision("bfloat16", moe=True).after_a_router(checkpoints).tolist() == [False, True, True, True]


@pytest.mark.parametrize(("good", "bad", "most"), [(1e-4, 9e-3, 0.05), (1, 0, 1), (0, 1, 1)])
def test_rows_near_zero_are_measured_against_the_usual_norm(good, bad, most):
    distance, _ = relative(abs(good - bad), good, bad, usual=1.0)
    assert most / 2 < distance <= most
