"""Checks a recording against transformers: `sequences` finds what to replay, and `judge` compares."""
