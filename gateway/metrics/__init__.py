"""Prometheus metrics, read from the pool at each scrape."""
