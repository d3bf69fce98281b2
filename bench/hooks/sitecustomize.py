"""Python imports this into each process of a row that has the folder on its path."""

import sys

if "worker.main" in sys.orig_argv:
    from bench.patches import patch_worker

    patch_worker()
