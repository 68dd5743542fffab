"""Every threshold, beside what set it."""

TOP_P_SLACK = 0.01
FLOAT32_SUM_ERROR = 1e-5
LOGPROB_ERROR = 2e-3
