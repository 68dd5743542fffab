"""What one rank's step shows to be wrong. The writer keeps the first such segment, and the report explains it."""

import numpy as np

from .chains import PositionChain, TokenChain
from .record import Flags, Header, Samples, Step


def bad_counters(step: Step, speculative: bool) -> Flags:
    """For each request, whether its counters, sequence length and positions disagree."""
    host, device = step.host_computed, step.device_computed
    # The host counts drafts that the device may yet reject.
    wrong = host < device if speculative else host != device
    expected = (device - step.starts)[step.owners] + np.arange(len(step.tokens))
    wrong[step.owners[step.positions != expected]] = True
    return np.asarray(wrong | (step.seq_lens != device + step.counts))


def missed_argmax(samples: Samples) -> Flags:
    """For each sample, whether a greedy request got a token whose logit is below the best. A tie is no miss."""
    return samples.greedy & (samples.behind > 0)


class Alarms:
    """Sees every step of one rank, in order."""

    def __init__(self, header: Header) -> None:
        self._speculative = header.speculative
        self._chains: list[PositionChain | TokenChain] = [PositionChain(header.speculative)]
        if header.coords.pp == 0:  # later stages read no tokens
            self._chains.append(TokenChain())
        self._last = 0

    def raised(self, step: Step) -> bool:
        follows, self._last = step.step == self._last + 1, step.step
        breaks = [chain.advance(step, step.samples, follows) for chain in self._chains]
        if any(breaks) or (step.audit and step.audit.has_fault):
            return True
        missed = step.samples is not None and missed_argmax(step.samples).any()
        return bool(missed or step.prints.nonfinite.any() or bad_counters(step, self._speculative).any())
