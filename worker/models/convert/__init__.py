"""Converts safetensors checkpoints to GGUF, with numpy and without torch."""
