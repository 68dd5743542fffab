"""What one rank's step shows to be wrong. The writer keeps the first such segment, and the report explains it."""

import numpy as np

from .record import Flags, Samples, Step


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


def any_alarm(step: Step, speculative: bool) -> bool:
    missed = step.samples is not None and missed_argmax(step.samples).any()
    return bool(missed or step.prints.nonfinite.any() or bad_counters(step, speculative).any())
