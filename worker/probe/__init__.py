"""Probes: short-lived child processes that list devices, fetch models and place them on GPUs."""
