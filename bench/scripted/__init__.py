"""Processes for measuring the gateway alone: it, workers with no model, and a bare writer."""
