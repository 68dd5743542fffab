"""A quick part of `make noise`: SmolLM2 in bfloat16, with a tenth of its traffic."""

from itertools import product

import pytest

from bench.noise.recordings import LEVELS, thin_to_light
from bench.noise.setups import AGAINST, Setup
from bench.noise.verdicts import alerted
from fixtures.engines import Request

pytestmark = pytest.mark.vllm

WAYS = list(product(LEVELS, AGAINST))


@pytest.fixture(scope="module")
def setup(engines, tmp_path_factory):
    made = Setup.of(tmp_path_factory.mktemp("noise"), "SmolLM2", "bfloat16", 12)
    made.record(engines, ["healthy", "damaged"])
    return made


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_healthy_traffic_raises_no_alarm(setup, way):
    outcome = setup.outcome("healthy", *way)
    assert (outcome.count("fault"), outcome.count("note") <= 1, outcome.rows > 100) == (0, True, True)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_no_fault_that_changes_the_output_is_clean(setup, way):
    damage = setup.damage("damaged", *way)
    assert (damage.clean, len(damage.misplaced) <= 1, damage.placed >= 4) == ([], True, True)


@pytest.mark.parametrize("level", LEVELS)
def test_the_writer_raises_an_alert_only_for_a_victim(setup, level):
    healthy, damaged = (alerted(setup.recordings.tap(side, level)) for side in ("healthy", "damaged"))
    assert healthy == []
    # One victim shares its steps with its twin, and at `light` its fault is only unexplained.
    assert damaged or level == "light"
    assert all(any(name.startswith("victim") for name in twins) for twins in damaged)


def test_a_thinned_deep_tap_stands_for_a_light_one(record, report, tmp_path):
    for level in LEVELS:
        asked, env = [Request("one", list(range(20)), {"max_tokens": 3})], {"VLLM_TAP_DIR": str(tmp_path / level)}
        record("mistral", asked, level, env, engine={"dtype": "bfloat16"})
    thin_to_light(tmp_path / "deep", tmp_path / "thinned")
    result = report("diff", tmp_path / "light", tmp_path / "thinned")
    assert (result.code, result.json["settings"]) == (0, [])
    assert result.json["checks"][0]["detail"] == "18 rows at 6 checkpoints: all bit-identical"
