"""Starts, watches and stops the child processes of one host. It knows neither HTTP nor the pool.

`launcher.py` has the loop. It has each model measured (`preparation.py`) against the host's memory
(`ledger.py`), and asks `reconcile.py` which workers start and stop. A `Deployment` carries that out
for one model, through its `ModelProcesses`, which has a `Supervisor` for each process.
`states.py` lists the reasons for which a model is unloaded.
"""
