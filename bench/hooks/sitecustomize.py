"""Make a CPU worker choose its drafts as it would on the simulated GPU. Python imports this."""

import sys

if "worker.main" in sys.orig_argv:
    from unittest.mock import patch

    from bench.rows.drafts import SIMULATED_COSTS

    patch("worker.engine.engine.Engine.calibrate", return_value=SIMULATED_COSTS).start()
    patch("worker.engine.capabilities._CPU_ROWS", 1).start()
