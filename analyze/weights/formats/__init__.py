"""Turns files into `Weights`: where each tensor lies, without reading its values."""
