"""Verifies, scans and compares model files. It knows nothing of the recorder, and imports torch only under torchrun."""
