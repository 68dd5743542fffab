"""The journal: each step without its fingerprints, as what the steps before it do not predict.

`columns` packs numbers, `prompts` stores each prefix once, and `batch` predicts a step. `encoder` and `decoder` share
these three. docs/format.md is the specification.
"""
