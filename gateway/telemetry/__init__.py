"""Prometheus metrics, and each key's usage."""
