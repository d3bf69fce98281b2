"""Runs the lines of stored batches, in the capacity that live requests leave.

runner.py finds the work, and starts a `Feeder` (feeder.py) for each backlog. A feeder claims a
few lines at a time, and line.py answers each. gateway/pool/backfill.py decides when they run.
"""
