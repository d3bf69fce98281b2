"""Prometheus metrics, each key's usage, and each request's line in the log and its trace.

phases.py splits a request's time, log_fields.py names the figures, and spans.py traces the same.

To add a metric, count it in gateway/pool/stats.py, add a `Series` to a list in series.py, and add a
row to docs/metrics.md. Those counters are kept for each load, which several models may share.
To count by the model's name as the client gave it, follow `Service.outcomes` and exposition.py.
"""
