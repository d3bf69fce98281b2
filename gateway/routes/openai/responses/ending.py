"""Ends a background response that is cancelled or has failed, from the store alone."""

from collections.abc import Iterator, Sequence

import orjson
from sqlalchemy import Connection

from gateway.http.errors import ApiError
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.openai.responses.reply import ResponseRenderer, fill_item, payloads_in
from gateway.routes.openai.responses.saving import take_snapshot
from gateway.routes.openai.responses.tools import Toolbox
from gateway.store import background
from gateway.store.background import Hold, Step, Update


def end_early(connection: Connection, hold: Hold, error: ApiError | None) -> None:
    """Fail a response whose row is locked, or with no error cancel it.

    It keeps the output that its readers were sent.
    """
    saved = background.load(connection, hold.id)
    assert saved
    envelope = orjson.loads(saved.body) | {"output": _output_of(saved.steps)}
    renderer = ResponseRenderer(envelope, Toolbox([]))
    last = saved.steps[-1]
    renderer.next_sequence = last.next_sequence
    events = renderer.failure(error) if error else renderer.cancelled()
    assert renderer.ended
    step = Step(last.number + 1, renderer.next_sequence, events)
    n_bytes = sum(each.n_bytes for each in saved.steps)
    ending = Update(hold, step, take_snapshot(renderer.ended), n_earlier_bytes=n_bytes)
    background.apply(connection, [ending])


def item_events(events: Sequence[bytes]) -> Iterator[Json]:
    """Yield those of some rendered events that belong to an output item."""
    for each in events:
        for event in map(orjson.loads, payloads_in(each)):
            if "output_index" in event:
                yield event


def _output_of(steps: Sequence[Step]) -> list[Json]:
    output: list[Json] = []
    pieces: list[str] | None = None  # of the item that is not done
    for event in item_events([step.events for step in steps]):
        if event["type"] == "response.output_item.added":
            output.append(event["item"])
            pieces = []
        elif event["type"] == "response.output_item.done":
            output[-1] = event["item"]
            pieces = None
        elif "delta" in event and pieces is not None:
            pieces.append(event["delta"])
    if pieces is not None:
        output[-1] = fill_item(output[-1], "".join(pieces), "incomplete")
    return output
