"""Converts a checkpoint with the converter of upstream llama.cpp, which the engine carries.

Start at `convert.py`. That converter trusts a repository's code, so `staging.py` shows it only
data files, and `guard.py` stops its process from loading any other code.
"""
