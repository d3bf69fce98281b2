"""Processes that measure the gateway alone: the gateway, workers with no model, a baseline."""
