"""What a single step shows: counters that disagree, a missed argmax, and values that are not finite."""

from collections.abc import Sequence

import numpy as np

from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Checkpoint, Step


def counter_events(step: Step, speculative: bool) -> list[Event]:
    """One for each request whose counters, sequence length and positions disagree."""
    host, device = step.host_computed, step.device_computed
    # The host counts drafts that the device may yet reject.
    wrong = host < device if speculative else host != device
    expected = (device - step.query_start_loc)[step.token_to_req] + np.arange(len(step.tokens))
    wrong[step.token_to_req[step.positions != expected]] = True
    events = []
    for i in (wrong | (step.seq_lens != device + step.counts)).nonzero()[0].tolist():
        positions = step.positions[step.query_start_loc[i] :][: step.counts[i]].tolist()
        detail = {"host": int(host[i]), "device": int(device[i]), "seq_len": int(step.seq_lens[i])}
        detail |= {"tokens": len(positions), "last_pos": positions[-1]}
        events.append(Event("host_dev_mismatch", step.reqs[i], positions[0], step.step, detail=detail))
    return events


def sampler_events(step: Step) -> list[Event]:
    """One for each token of a greedy request whose logit is below the best, and then those that the writer found."""
    if (samples := step.samples) is None:
        return []
    events = []
    for i in (samples.greedy & (samples.logit_gap_to_best > 0)).nonzero()[0].tolist():
        token, gap = samples.row[i], float(samples.logit_gap_to_best[i])
        detail = {"sampled": int(samples.sampled[i]), "argmax": int(samples.argmax[i]), "behind": gap}
        events.append(Event("sampler", step.req_of(token), int(step.positions[token]), step.step, detail=detail))
    return events + (samples.events or [])


def nonfinite_events(step: Step, checkpoints: Sequence[Checkpoint]) -> list[Event]:
    """One for each fingerprinted row with a NaN or an infinity, at the first checkpoint that has one."""
    counts = step.fingerprints.nonfinite
    events = []
    for row in np.flatnonzero(counts.any(1)).tolist() if np.count_nonzero(counts) else ():
        token, column = step.rows[row], int((counts[row] > 0).argmax())
        where = step.req_of(token), int(step.positions[token]), step.step, [checkpoints[column].name]
        events.append(Event("nonfinite", *where, detail={"row": row, "values": int(counts[row, column])}))
    return events
