"""Starts, watches and stops the child processes of one host. It knows neither HTTP nor the pool."""
