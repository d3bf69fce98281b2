"""Report what a step costs on this GPU, as a worker measures it when it loads."""

import ast
import re
from pathlib import Path
from statistics import linear_regression

import uvloop

from bench.card.server import serving_on_gpu
from bench.client import COMPLETION, BadReply, Client
from bench.processes import ServerProcess
from bench.report import spread
from protocol.costs import Costs

_LOADS = 3
_MOST_STREAMS = 64


def logged_costs(log: str) -> Costs:
    """Parse the `Costs` that a worker logged when it loaded."""
    if not (line := re.search(r"measured (Costs\(.*\))", log)):
        raise BadReply(f"the worker logged no costs:\n{log[-2000:]}")
    call = ast.parse(line[1], mode="eval").body
    assert isinstance(call, ast.Call)
    return Costs(**{str(field.arg): ast.literal_eval(field.value) for field in call.keywords})


def figures(costs: Costs) -> dict[str, float]:
    """Return the costs by label. The first two fit a line to the batches of up to 64 tokens."""
    sizes, seconds = zip(*(pair for pair in costs.batches if pair[0] <= _MOST_STREAMS), strict=True)
    line = linear_regression(sizes, seconds)
    return {
        "a pass, us": line.intercept * 1e6,
        "each token in it, us": line.slope * 1e6,
        "a state's copy to the host, us a MB": costs.copy_byte * 1e12,
        "any such copy, us": costs.copy * 1e6,
        "a batch of a new shape, us": costs.reshape * 1e6,
        "a token's look at a cell, ns": costs.cell * 1e9,
        "a stream's read of a cell, ns": costs.cell_read * 1e9,
    } | {f"a batch of {n}, ms": seconds * 1e3 for n, seconds in costs.batches}


def check_logits(server: ServerProcess) -> None:
    """Raise `BadReply` if the GPU computes NaN (null in JSON), which would void its timings."""
    body = {"prompt": list(range(300, 400)), "n_predict": 8, "n_probs": 5, "ignore_eos": True}
    [(_, reply)] = uvloop.run(Client([server]).post(COMPLETION, body)).events
    rows = [
        [top["logprob"] for top in t["top_logprobs"]] for t in reply["completion_probabilities"]
    ]
    if not rows or not all(
        row and all(p is not None and -50 < p <= 0 for p in row) for row in rows
    ):
        raise BadReply(f"the model's likeliest tokens have these log-probabilities: {rows}")


def measure(model: Path) -> None:
    """Load the model several times, and print the median of each cost."""
    samples: dict[str, list[float]] = {}
    for _ in range(_LOADS):
        with serving_on_gpu(model, 1, "-np", _MOST_STREAMS, "-c", 32768, "-v") as server:
            check_logits(server)
            costs = logged_costs(server.log.read_text(errors="replace"))
        for name, value in figures(costs).items():
            samples.setdefault(name, []).append(value)
    print(f"{model.name}: logits are finite. Medians of {_LOADS} loads, with the extremes.")
    print(*(f"{name:38}{spread(values)}" for name, values in samples.items()), sep="\n")
    print(f"The last load: {costs}")
