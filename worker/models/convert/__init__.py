"""Safetensors checkpoints to GGUF, with numpy alone."""
