"""All that crosses between the engine's side and the writer, as plain data."""
