"""The sweep, where only the rows of a step's own requests are safe to read."""

import numpy as np

from tapreport.tap.capture.sweep import Sweep
from tapreport.tap.messages.block_tables import BlockTables, CacheGroupSpec, RequestBlocks

BLOCKS = [[1, 2], [3, 4], [1, 5]]  # by request index


def sweep_of(step_rows):
    tables = BlockTables({0: CacheGroupSpec(4, 8, 2)}, 3)
    for index, blocks in enumerate(BLOCKS):
        tables.add_request(RequestBlocks(index, str(index), 8, [blocks]))
    return Sweep(tables, 0, step_rows, step_rows), tables


def test_a_shared_block_is_read_for_any_of_its_holders():
    sweep, tables = sweep_of(100)
    slots, waiting = sweep.next_rows(np.array([0]))
    assert (set(slots // 4), waiting) == ({1, 2}, 12)
    tables.release(2)
    assert set(sweep.next_rows(np.array([0]))[0] // 4) == {1, 2}
    assert set(sweep.next_rows(np.array([1]))[0] // 4) == {3, 4}


def test_requests_that_take_turns_have_all_their_rows_read():
    """As pipeline stages run them. Each block's turn in the sweep comes in a step without its request."""
    sweep, _ = sweep_of(10)
    read = set()
    for step in range(6):
        running = [[1], [0, 2]][step % 2]
        slots, _ = sweep.next_rows(np.array(running))
        assert len(slots) <= 10
        assert set(slots // 4) <= {block for index in running for block in BLOCKS[index]}
        read.update(slots)
    assert read == set(range(4, 24))
