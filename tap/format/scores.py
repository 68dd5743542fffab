"""What the device computes of a row of logits and the token that was sampled from it."""

import numpy as np

# Logits closer than this count as tied, since the sampler's own arithmetic rounds.
TIE = 1e-3

# A sum is of exp((logit - best) / temperature), or with a temperature of 1 where it says `raw`. The `logit` is NaN for
# a token outside the vocabulary. "Above" means more than TIE above it.
SCORE = np.dtype([(name, "<f4") for name in ("token", "logit", "best", "raw_sum", "sum", "sum_above", "count_above")])
SCORE_WORDS = SCORE.itemsize // 4
