"""The engine's side of the recorder. It queues work on the device, and never waits for it."""
