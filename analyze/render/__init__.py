"""Text and JSON: two renderings of the same findings."""
