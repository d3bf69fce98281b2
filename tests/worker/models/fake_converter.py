"""A stand-in for llama.cpp's converter, which needs no torch. config.json says what it does."""

import argparse
import json
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

ENGINE = Path(__file__).parents[1]

parser = argparse.ArgumentParser()
parser.add_argument("model", type=Path)
parser.add_argument("--outfile", type=Path)
parser.add_argument("--outtype")
for flag in ("--vocab-only", "--mmproj", "--sentence-transformers-dense-modules"):
    parser.add_argument(flag, action="store_true")
arguments = parser.parse_args()

config = json.loads((arguments.model / "config.json").read_text())
files = sorted(path.name for path in arguments.model.iterdir())
with (ENGINE / "runs.jsonl").open("a") as runs:
    run = {"pid": os.getpid(), "outtype": arguments.outtype, "files": files, "config": config}
    print(json.dumps(run), file=runs)

(architecture,) = config["architectures"]
if architecture not in (["Seeing"] if arguments.mmproj else ["Seeing", "Known"]):
    logging.error("Model %s is not supported", architecture)
    sys.exit(1)
if arguments.vocab_only:
    raise KeyError("a tensor that has not been downloaded")

shutil.copy(ENGINE / ("projector.gguf" if arguments.mmproj else "model.gguf"), arguments.outfile)
print("\rWriting: 100%|##########|", end="", file=sys.stderr, flush=True)
exec(config.get("then", ""), {"os": os, "signal": signal, "outfile": arguments.outfile})
