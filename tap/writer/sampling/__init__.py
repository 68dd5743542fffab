"""Works out, from the model's logits and each request's own settings, what the sampler was allowed to do.

`tokens` reads the message, `requests` applies masks and penalties to the best logits, `truncation` bounds what
top-k, top-p and min-p keep, and `check` compares the sampler's tokens and logprobs with that.
"""
