"""Runs the converter under the guard: python -m worker.models.upstream.child ORIGIN SCRIPT ARGS.

ORIGIN is the folder of the checkpoint's own files. A failure is logged as one error.
"""

import importlib
import logging
import runpy
import sys
from pathlib import Path

from worker.models.errors import summarize_error
from worker.models.upstream.config_keys import keep_config_keys
from worker.models.upstream.guard import install_guard, refuse
from worker.parent import Parent

log = logging.getLogger(__name__)


def main() -> None:
    Parent()
    origin, script = sys.argv[1:3]
    sys.argv = sys.argv[2:]
    sys.path.insert(0, str(Path(script).parent))
    install_guard(trusted=sys.path, untrusted=[origin, str(Path(origin).resolve()), "."])
    try:
        # torch has an unpickler of its own, which raises no audit event.
        vars(importlib.import_module("torch"))["load"] = lambda *_, **__: refuse("load a pickle")
        keep_config_keys()
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        log.error("%s: %s", type(error).__name__, summarize_error(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
