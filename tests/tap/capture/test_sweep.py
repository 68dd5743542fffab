"""The audit at a server's scale: it reads each live row once, however many requests share it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from fixtures.simulated import BLOCK, Shape, SimulatedServer

SHAPE = Shape(layers=4, slots=60_000, max_num_reqs=64, max_num_tokens=4096, max_model_len=8192)
SHARED, OWN, ROWS_A_STEP = 4000, 40, 500


@pytest.fixture
def server(tap):
    server = SimulatedServer(tap, "guard", SHAPE, inline=True, audit_mb=ROWS_A_STEP * 4 * 512 / 2**20)
    server.prefix = server.words(SHARED)
    return server


def start(server, lives):
    reqs = [server.submit(np.append(server.prefix, server.words(OWN)), life) for life in lives]
    server.fill()
    return reqs


def damage(server, slots):
    def edit(read, hashes):
        hashes[np.isin(read, slots), 2] = 7

    server.device.damage = edit


def run(server, steps):
    for _ in range(steps):
        server.step()


def test_a_sweep_reads_each_live_row_once(server):
    start(server, [99] * 64)
    run(server, 40)
    live = {int(server.table[n, p // BLOCK]) * BLOCK + p % BLOCK for n in range(64) for p in range(server.done[n] - 20)}
    reads = []
    server.device.damage = lambda slots, hashes: reads.extend(slots.tolist() if len(slots) > 64 else ())
    run(server, 17)  # a sweep has more rows than these steps read
    assert max(Counter(reads).values()) == 1
    run(server, 6)
    assert live <= set(reads)


def test_damage_to_every_requests_own_row_is_found_behind_a_shared_prefix(server, tap, report):
    reqs, pos = start(server, [40] * 64), SHARED + 5
    damage(server, server.table[:, pos // BLOCK] * BLOCK + pos % BLOCK)
    run(server, 36)
    server.recorder.close()
    result = report(tap)
    assert sorted((each["req"], each["pos"], each["layer"]) for each in result.faults) == [(r, pos, 2) for r in reqs]
    (cache,) = (check for check in result.json["checks"] if check["name"] == "cache")
    assert "a full sweep takes up to 1" in cache["detail"]


def test_a_request_that_ends_before_the_sweep_reaches_its_shared_block_is_not_clean(server, tap, report):
    writer, early, late = start(server, [3, 3, 40])
    server.submit(server.words(4000), 40)
    damage(server, [server.table[2, 200] * BLOCK])
    run(server, 35)
    server.recorder.close()
    assert [report(tap, "--req", req).code for req in (writer, early, late)] == [1, 1, 1]


def test_a_fault_in_every_slot_is_one_finding_for_each_request(tap, report):
    server = SimulatedServer(tap, "guard", replace(SHAPE, max_num_reqs=256), inline=True)
    reqs = [server.submit(server.words(20), 40) for _ in range(256)]
    server.fill()
    server.tamper = lambda arrays: arrays.update(slots=np.roll(arrays["slots"], 1))
    run(server, 8)
    server.recorder.close()
    named = [each for each in report(tap).faults if each["kind"] == "bad_slot"]
    assert ({req for each in named for req in each["victims"]}, len(named) <= 256) == (set(reqs), True)
    assert len(list(tap.glob("*.step*"))) <= 3
