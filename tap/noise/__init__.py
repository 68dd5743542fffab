"""Answers "is this difference only rounding?". docs/noise.md has the calibration."""
