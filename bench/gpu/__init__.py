"""What a step costs on an H100, computed from the kernels as they compile for it. No GPU is needed."""
