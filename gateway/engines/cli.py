"""Build an engine from any llama.cpp, and print its folder for slotpool's --engine flag."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from gateway.engines.build import build_engine, native_recipe, portable_recipe
from gateway.engines.cache import BuildError, say
from gateway.engines.sources import UPSTREAM, find_source, pinned_source
from protocol.launch.engine import ENGINE_VARIABLE


def check_engine(folder: Path) -> None:
    """Load an engine in a child, as a worker would. Raise BuildError with what differs."""
    environment = os.environ | {ENGINE_VARIABLE: str(folder)}
    command = [sys.executable, "-P", "-m", "worker.engine"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise BuildError(cause or f"loading the engine ended with status {done.returncode}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="slotpool-engine", description=__doc__)
    parser.add_argument(
        "source",
        nargs="?",
        help="a folder, a commit, a tag, a branch, or a pull request as pr:1234 or as its URL;"
        " by default, the llama.cpp that slotpool was released with",
    )
    parser.add_argument("--repository", default=UPSTREAM, help="default: %(default)s")
    parser.add_argument(
        "--portable", action="store_true", help="build for every CPU, and not for this machine's"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if options.source:
            source = find_source(options.source, options.repository)
        else:
            source = pinned_source()
        recipe = portable_recipe() if options.portable else native_recipe()
        folder = build_engine(source, recipe)
        check_engine(folder)
    except (BuildError, OSError) as error:
        sys.exit(f"slotpool-engine: {error}")
    except KeyboardInterrupt:
        sys.exit("slotpool-engine: interrupted; no engine was changed")
    say(f"Built llama.cpp {source.commit}. To serve with it, add: --engine {folder}")
    print(folder)


if __name__ == "__main__":
    main()
