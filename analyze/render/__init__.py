"""The three renderers of a `Result`: text, JSON and HTML."""
