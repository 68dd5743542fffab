"""The adapter for vLLM. `plugin` is its entry point."""
