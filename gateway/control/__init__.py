"""The control plane: applies settings and reloads, and downloads and loads models."""
