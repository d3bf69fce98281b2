"""Measure slotpool against llama-server and against bare loops. docs/performance.md says how."""

import argparse
import asyncio
import json
import resource
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from bench import machine, plot, row
from bench.client import BadReply
from bench.report import Result, as_text
from bench.rig import Rig, model_file
from bench.rows import ROWS, USUAL_ROWS
from bench.traces import TraceError, read_trace, sample_of
from gateway.control.launcher.discovery import discover
from protocol.launch.facts import LaunchError
from scripts import native
from worker.models.errors import ModelError


def _parse_rows(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in ROWS:
            raise argparse.ArgumentTypeError(f"no row is {name!r}; choose from {', '.join(ROWS)}")
    return names


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _in_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def _out_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {Path(text).parent}")
    return Path(text)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="repository, file or folder")
    add("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", help="the same, for embed")
    add("--rows", type=_parse_rows, help=f"some of {','.join(ROWS)}")
    add("--runs", type=_parse_count, default=3, help="runs of each contender (default 3)")
    add("--threads", type=_parse_count, help="of each worker and peer (default: slotpool's)")
    add("--trace", type=_in_file, help="in Mooncake's format, for the replay (default: generated)")
    add("--sample", type=int, default=0, help="which of the trace's samples (default 0)")
    add("--quick", action="store_true", help="small sizes, only to see that the rows work")
    add("--peer", type=_in_file, help="a llama-server (default: built from our source and flags)")
    add("--json", type=_out_file, metavar="FILE", help="save every sample, after each row")
    add("--plot", type=_out_file, metavar="FILE.svg", help="draw the results against their targets")
    add("--load", type=_in_file, metavar="FILE", help="show a saved --json, and measure nothing")
    return parser.parse_args()


def _show_setup(setup: dict[str, str]) -> None:
    print(*(f"{name:>12}: {value}" for name, value in setup.items()), sep="\n")
    print("\nMedians, with the lowest and highest run. A ratio above 1 is better.\n", flush=True)


def _save_results(
    options: argparse.Namespace, setup: dict[str, str], results: list[Result]
) -> None:
    if options.json:
        saved = {"setup": setup, "results": [asdict(result) for result in results]}
        options.json.write_text(json.dumps(saved, indent=1) + "\n")
    if options.plot:
        caption = f"{setup['model']} on {setup['hardware']}; medians of {setup['runs']}"
        options.plot.write_text(plot.draw(caption, results), encoding="utf-8")


def _show_saved(options: argparse.Namespace) -> None:
    try:
        saved = json.loads(options.load.read_text())
        setup = saved["setup"]
        results = [Result.from_json(each) for each in saved["results"]]
    except (ValueError, LookupError, TypeError) as error:
        sys.exit(f"bench: {options.load} is not what --json writes: {error!r}")
    results = [result for result in results if result.row in (options.rows or ROWS)]
    _show_setup(setup)
    print(*map(as_text, results), sep="\n")
    _save_results(options, setup, results)


def _run_rows(options: argparse.Namespace) -> None:
    """Run and print the rows. A failed row does not stop the rest; a missed target is no error."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each stream
    trace = sample_of(read_trace(options.trace), options.sample) if options.trace else None
    model = model_file(options.model)
    peer = options.peer or native.peer()
    gpus = asyncio.run(discover())
    rig = Rig(model, options.embedder, peer, gpus, options.threads, options.quick, trace)
    runs = f"{options.runs} quick run(s)" if options.quick else f"{options.runs} run(s)"
    setup = machine.describe(rig) | {"runs": runs}
    _show_setup(setup)
    results, failed = [], []
    for name in options.rows or USUAL_ROWS:
        try:
            results.append(row.run(name, ROWS[name](rig), options.runs))
        except (BadReply, ModelError) as error:
            failed.append(name)
            print(f"{name}: FAILED: {error}\n", flush=True)
        else:
            print(as_text(results[-1]), flush=True)
            _save_results(options, setup, results)
    outcomes = [v.outcome for result in results for v in result.verdicts if v.outcome]
    print(f"{outcomes.count('met')} of {len(outcomes)} targets met")
    if failed:
        sys.exit(f"bench: these rows failed: {', '.join(failed)}")


def main() -> None:
    options = _parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind
    try:
        if options.load:
            _show_saved(options)
        else:
            _run_rows(options)
    except (ModelError, LaunchError, TraceError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")


if __name__ == "__main__":
    main()
