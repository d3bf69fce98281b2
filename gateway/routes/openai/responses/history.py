"""Completes a request's input with the stored items that it names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import orjson

from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.body import run_json_work, validate
from gateway.http.body_memory import Claim
from gateway.http.errors import invalid
from gateway.http.json_limits import JsonLimits
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.openai.responses.request import InputItems, ResponsesBody
from gateway.store.history import History, HistoryQuery, HistoryTooLarge, read_history
from gateway.store.responses import Origin
from gateway.store.store import Store

_UNCLAIMED_BYTES = 2**18  # so much is read before its memory is claimed


class Unstored(NamedTuple):
    """A response that only a WebSocket remembers: all its history, input and output."""

    id: str
    items: list[bytes]  # JSON

    @property
    def n_bytes(self) -> int:
        return sum(map(len, self.items))


@dataclass(frozen=True, slots=True)
class WholeInput:
    """A request with all that the model is to read."""

    body: ResponsesBody  # its input has all the items
    items: list[Json]
    n_stored: int  # how many of the first items are those of the origin's sources
    origin: Origin

    @property
    def own_items(self) -> list[Json]:
        """The items that a stored response keeps as its input."""
        return self.items[self.n_stored :]


async def complete_input(
    store: Store, body: ResponsesBody, fields: Json, use: ModelUse, last: Unstored | None = None
) -> WholeInput:
    """Put a request's history before its input, and the items that it refers to in their places."""
    if body.previous_response_id and body.conversation_id:
        raise invalid("conversation", "it cannot be combined with previous_response_id")
    given = given_items(fields)
    remembered = last.items if last and last.id == body.previous_response_id else None
    previous_id = body.previous_response_id if remembered is None else ""
    query = HistoryQuery(
        use.caller.owner, previous_id, body.conversation_id, find_references(given, "input")
    )
    history = History(Origin(), [], [], 0)
    if query.previous_id or query.conversation_id or query.references:
        history = await load_history(store, query, use.claim)
    elif remembered is None:
        return WholeInput(body, given, 0, Origin())

    earlier = history.earlier if remembered is None else remembered
    n_bytes = sum(map(len, earlier + history.referenced))
    n_bytes += await use.offload(lambda: len(orjson.dumps(fields)))
    use.n_body_bytes = n_bytes
    await claim_parsed(earlier + history.referenced, use.claim)

    def join() -> WholeInput:
        items = [*map(orjson.loads, earlier), *replace_references(given, history.referenced)]
        if body.previous_response_id or body.conversation_id:
            _check_results(items, len(earlier))
        whole = body.with_input(validate(InputItems, {"input": items}).input, len(earlier))
        return WholeInput(whole, items, len(history.earlier), history.origin)

    return await use.offload(join)


async def load_history(store: Store, query: HistoryQuery, claim: Claim) -> History:
    """Read stored items. Large ones wait for memory, as a large body does."""
    room = _UNCLAIMED_BYTES
    while True:
        try:
            return await store.read(partial(read_history, query=query, max_bytes=room))
        except HistoryTooLarge as large:
            if large.n_bytes > limits.BODY_BYTES:
                problem = f"its stored history is over the limit of {limits.BODY_BYTES >> 20} MiB"
                raise invalid("input", problem) from None
            await claim.grow(large.n_bytes - room)
            room = large.n_bytes


async def claim_parsed(texts: Sequence[bytes], claim: Claim) -> None:
    """Claim the memory that stored items take once parsed. They have the limits of one body."""
    json_limits = JsonLimits("the stored history")
    n_bytes = sum(map(len, texts))
    await run_json_work(claim.caller, n_bytes, lambda: json_limits.add(b",".join(texts)))
    await claim.grow(json_limits.parsed_bytes)


def given_items(fields: Json) -> list[Json]:
    """Return the `input` of a valid request as a list of items."""
    given = fields.get("input")
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    return given or []


def find_references(given: Sequence[Json], field: str) -> dict[str, str]:
    """Return the ids that the references among some items name, by their fields."""
    if len(given) > limits.MESSAGES:
        raise invalid(field, f"the limit is {limits.MESSAGES} items")
    references = {}
    for index, item in enumerate(given):
        if _is_reference(item):
            if not isinstance(item.get("id"), str):
                raise invalid(f"{field}[{index}].id", "give the id of a stored item")
            references[f"{field}[{index}]"] = item["id"]
    return references


def replace_references(given: Sequence[Json], referenced: Sequence[bytes]) -> list[Json]:
    found = map(orjson.loads, referenced)
    return [next(found) if _is_reference(item) else item for item in given]


def _is_reference(item: Json) -> bool:
    if item.get("type") is None:  # a reference may leave out its type
        return bool(item.get("id")) and not item.get("role")
    return bool(item["type"] == "item_reference")


def _check_results(items: Sequence[Json], n_earlier: int) -> None:
    """Refuse a new result that answers no call, which shows that the wrong history was named."""
    call_ids = set()
    for index, item in enumerate(items):
        call_id = item.get("call_id")
        if not isinstance(call_id, str):
            continue
        if item.get("type") not in ("function_call_output", "custom_tool_call_output"):
            call_ids.add(call_id)
        elif index >= n_earlier and call_id not in call_ids:
            problem = f"no earlier tool call has the id {call_id[:128]!r}"
            raise invalid(f"input[{index - n_earlier}].call_id", problem)
