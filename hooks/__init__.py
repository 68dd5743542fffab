"""The only code that knows an engine: the vLLM plugin and the layer families."""
