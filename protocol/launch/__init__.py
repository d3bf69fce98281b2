"""What a launcher gives its child processes, and what its probes answer.

A probe is a short-lived child that lists devices, fetches a model, or places models on GPUs.
"""
