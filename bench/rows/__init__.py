"""The rows of the benchmark, by name."""

from collections.abc import Callable

from bench.rig import Rig
from bench.row import Row
from bench.rows import (
    chats,
    edits,
    embeddings,
    gateway,
    guards,
    host,
    long_prompt,
    schema,
    simulated,
    streams,
)

ROWS: dict[str, Callable[[Rig], Row]] = {
    "one": streams.one,
    "eight": streams.eight,
    "mixed": streams.mixed,
    "embed": embeddings.row,
    "chats": chats.row,
    "long": long_prompt.row,
    "json": schema.row,
    "edits": edits.row,
    "gateway": gateway.streams,
    "routing": gateway.routing,
    "host": host.row,
    "guards": guards.row,
    "sim-one": simulated.one,
    "sim-64": simulated.many,
    "sim-penalty": simulated.penalty,
    "sim-turnover": simulated.turnover,
    "sim-schema": simulated.schema,
    "sim-rows": simulated.whole_rows,
}
