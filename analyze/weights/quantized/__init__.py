"""Quantized weights: their parts, their config, and the values that they stand for."""
