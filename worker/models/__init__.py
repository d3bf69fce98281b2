"""Finds, downloads and converts the GGUF files of a model, and reads their headers."""
