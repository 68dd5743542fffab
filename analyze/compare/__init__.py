"""Compares one row of two dumps. The only part of `analyze` that imports torch."""
