"""Runs every check that needs only one rank's steps."""

from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Header, Step

from .continuity import PositionChain, TokenChain
from .frozen import FrozenRows
from .step import counter_events, nonfinite_events, sampler_events


class SingleRankChecks:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._chains: list[PositionChain | TokenChain] = [PositionChain(header.speculative)]
        if header.coords.pp == 0:  # later stages read no tokens
            self._chains.append(TokenChain())
        self._frozen = FrozenRows(header, alone=True)
        self._last_step = 0

    def events(self, step: Step) -> list[Event]:
        """Call it with each step, in order. The cache ledger's events are among the results."""
        follows, self._last_step = step.step == self._last_step + 1, step.step
        self._frozen.forget(step.finished)
        frozen = self._frozen.advance([step]) if len(step.rows) else ()
        return [
            *counter_events(step, self._header.speculative),
            *(event for chain in self._chains for event in chain.advance(step, step.samples, follows)),
            *(step.audit.events if step.audit else ()),
            *nonfinite_events(step, self._header.checkpoints),
            *(event for event in frozen if event.detail["cause"] != "zeros"),
            *(step.adapters.events if step.adapters else ()),
            *sampler_events(step),
        ]
