"""Benchmarks and the soak test. They drive real servers, on loopback only."""
