"""Runs a probe: python -m worker.probe TOPIC."""

from worker.probe.main import main

main()
