"""Turns messages into tap files, away from the engine's thread."""
