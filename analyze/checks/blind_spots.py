"""Says which layers, checkpoints and rows have no fingerprints, so that "clean" is not taken to cover them."""

from collections import defaultdict

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count, listed
from tapreport.tap.format import roles
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Flags

from .base import Check, Context


class BlindSpotCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._order = context.order
        self._steps = 0  # those with fingerprinted rows
        self._fired = np.zeros(len(self._order.checkpoints), np.int64)
        self._bare_rows = self._journal_steps = 0
        self._states_take_turns = False

    def on_step(self, group: StepGroup[Step]) -> None:
        lead = group.first_rank
        self._states_take_turns |= bool(lead.audit and lead.audit.counts.unread_state_elements)
        if lead.journal:
            self._journal_steps += bool(self.context.wanted(lead).any())
            self._bare_rows += int(lead.counts[self.context.wanted(lead) & (lead.journal.row_hashes == 0)].sum())
        else:
            self._bare_rows += self.context.wanted_tokens(lead) - self.context.wanted_rows(lead)
        if len(lead.rows) or (lead.journal and lead.journal.row_hashes.any()):
            self._steps += 1
            fired = np.zeros(len(self._fired), bool)
            for rank, step in group.records.items():
                taken = _taken(step)
                if taken is True and step.fingerprints.hashes.shape[1] == len(fired):
                    self._fired += 1
                    return
                fired[self._order.indices(rank)] |= taken
            self._fired += fired

    def coverage(self) -> list[Coverage]:
        reasons: dict[str, dict[str, None]] = defaultdict(dict)
        for header in self.context.run.headers.values():
            for uncovered in header.uncovered:
                reasons[uncovered.why][uncovered.what] = None
        for checkpoint, fired in zip(self._order.checkpoints, self._fired.tolist(), strict=True):
            if self._states_take_turns and checkpoint.role in (roles.STATE, roles.CONV):
                reasons["taken in turn, as far as VLLM_TAP_AUDIT_MB allows"][checkpoint.name] = None
            elif fired < self._steps:
                reasons[f"not taken in {self._steps - fired:,} of {count(self._steps, 'step')}"][checkpoint.name] = None
        spots = [Coverage("checkpoints", False, reason=f"{listed(whats)}: {why}") for why, whats in reasons.items()]
        if self._bare_rows:
            why = f"VLLM_TAP_ROWS or VLLM_TAP_REQ left {count(self._bare_rows, 'row')} without fingerprints"
            spots.append(Coverage("rows", False, reason=why))
        if self._journal_steps:
            why = (
                f"{count(self._journal_steps, 'step')} kept only as a journal, where twins were compared within a "
                "batch but not across steps, and `diff` has no rows; a request with tapdump in its id keeps them"
            )
            spots.append(Coverage("fingerprints", False, reason=why))
        return spots


def _taken(step: Step) -> Flags | bool:
    """The checkpoints that some row has. True is all."""
    if not step.journal:
        return (step.fingerprints.complete and len(step.rows) > 0) or np.asarray(step.fingerprints.hashes.any(0))
    return not step.journal.untaken or ~np.isin(np.arange(step.fingerprints.hashes.shape[1]), step.journal.untaken)
