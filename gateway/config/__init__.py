"""Reads flags, environment variables, config files and presets into settings."""
