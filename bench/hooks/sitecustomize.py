"""Apply `bench.patches` in workers. Python imports this when its folder is on PYTHONPATH."""

import sys

if "worker.main" in sys.orig_argv:
    from bench.patches import patch_worker

    patch_worker()
