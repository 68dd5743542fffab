"""Holds the names and shapes of the weights to the config, by rules that hold across architectures."""
