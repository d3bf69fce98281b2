"""Flags, variables and config files, and the model and worker settings that they fill."""
