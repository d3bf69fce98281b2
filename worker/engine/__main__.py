"""Checks that the engine loads and matches the bindings: python -m worker.engine."""

import importlib
import pkgutil
import sys

import worker.engine
from protocol.launch.engine import EngineError

try:
    # Each module declares its functions as it is imported.
    for module in pkgutil.iter_modules(worker.engine.__path__, "worker.engine."):
        if module.name != "worker.engine.__main__":
            importlib.import_module(module.name)
    importlib.import_module("worker.engine.native").start()
except EngineError as error:
    sys.exit(str(error))
