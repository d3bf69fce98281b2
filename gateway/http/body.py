"""Reads a request's body as JSON, whatever its Content-Type, and validates it with pydantic."""

import asyncio
import codecs
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema

from gateway.http import limits
from gateway.http.body_memory import Claim
from gateway.http.compression import decompressed_blocks, is_compressed
from gateway.http.errors import ApiError, invalid
from gateway.http.fair_limiter import FairThreadPool
from gateway.http.json_limits import JsonLimits

UNREADABLE_BODY = "the body cannot be read; check its length and its chunks"
_SMALL_BYTES = 2**15  # any work on so much JSON is over in a few milliseconds
_HUGE_BYTES = 2**24  # work on so much holds the GIL for tenths of a second
_DECOMPRESSOR_BYTES = 2**22
_PAUSE_SECONDS = 0.25
_THREADS = FairThreadPool(2**20)

# JavaScript clients cut strings inside an emoji. Group 1 matches only a lone surrogate's escape.
_LONE_SURROGATE = re.compile(
    rb"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F]\w\w)|.)", re.DOTALL
)


def _fail_fast(schema: Any) -> None:
    """Make every list in a schema stop at its first bad item, and not build an error for each."""
    if isinstance(schema, dict):
        if schema.get("type") == "list":
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)


class Body(BaseModel):
    """The base class of request bodies. Null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        schema = handler(source)
        _fail_fast(handler.resolve_ref_schema(schema))
        return schema


class ModelBody(Body):
    """A request body that may name a model."""

    model: str = ""


B = TypeVar("B", bound=BaseModel)
T = TypeVar("T")


async def run_json_work(caller: str, n_bytes: int, work: Callable[[], T]) -> T:
    """Run `work`, which handles about `n_bytes` of JSON: at once if small, or else in a thread."""
    if n_bytes <= _SMALL_BYTES:
        return work()
    if n_bytes > _HUGE_BYTES:
        await asyncio.sleep(_PAUSE_SECONDS)  # a short request is served between two such stalls
    return await _THREADS.run(caller, n_bytes, work)


async def read_body(request: web.Request, seconds: float, claim: Claim) -> bytearray:
    """Read a body within a timeout, and claim the memory to parse it.

    That memory is twice the body's size, and the estimated size of its objects.
    """
    try:
        async with asyncio.timeout(seconds) as deadline:
            raw = await _read_blocks(request, partial(grow_claim, claim, deadline))
        if is_compressed(request):
            claim.shrink(_DECOMPRESSOR_BYTES)
    except TimeoutError:
        raise body_timeout_error(seconds) from None
    except web.RequestPayloadError:
        raise ApiError(400, UNREADABLE_BODY) from None
    if raw.startswith(codecs.BOM_UTF8):
        del raw[: len(codecs.BOM_UTF8)]
    return raw


async def grow_claim(claim: Claim, deadline: asyncio.Timeout, n_bytes: int) -> None:
    """Grow a claim to so many bytes. The wait does not count against the client's deadline."""
    loop = asyncio.get_running_loop()
    when = deadline.when()
    assert when is not None
    seconds_left = when - loop.time()
    deadline.reschedule(None)
    await claim.grow(n_bytes - claim.n_bytes)
    deadline.reschedule(loop.time() + seconds_left)


async def _read_blocks(request: web.Request, grow: Callable[[int], Awaitable[None]]) -> bytearray:
    """Read the decompressed body, checking its limits and growing its claim block by block."""
    raw = bytearray()
    json_limits = JsonLimits("the body")
    check_body_size(request.content_length or 0)
    overhead = _DECOMPRESSOR_BYTES if is_compressed(request) else 0
    if overhead:
        await grow(overhead)
    async for block in decompressed_blocks(request):
        check_body_size(len(raw) + len(block))
        raw += block
        if request.content.at_eof() and _is_small(raw) and not overhead:
            break
        json_limits.add(block)
        await grow(overhead + 2 * len(raw) + json_limits.parsed_bytes)
        if len(block) > _SMALL_BYTES:
            await asyncio.sleep(0)  # decompression never waits, so let other requests run
    return raw


def _is_small(raw: bytearray) -> bool:
    """Return whether a body is too small to reach any limit, as most are, and needs no count."""
    return len(raw) <= _SMALL_BYTES and raw.count(b"[") + raw.count(b"{") <= limits.NESTING


def body_timeout_error(seconds: float) -> ApiError:
    return ApiError(408, f"the body did not arrive within the limit of {seconds:g} s")


def check_body_size(n_bytes: int) -> None:
    if n_bytes > limits.BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {limits.BODY_BYTES >> 20} MiB")


def parse_json(raw: bytearray) -> Any:
    """Parse JSON, with U+FFFD in place of lone surrogates, or raise a 400."""
    try:
        return _parse(raw)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None


def parse_within_limits(raw: bytearray, what: str) -> Any:
    """Parse JSON that did not come through `read_body`, under the limits of a body."""
    if len(raw) > limits.BODY_BYTES:
        raise ApiError(413, f"{what} is over the limit of {limits.BODY_BYTES >> 20} MiB")
    if not _is_small(raw):
        JsonLimits(what).add(bytes(raw))
    try:
        return _parse(raw)
    except orjson.JSONDecodeError as error:
        problem = f"{what} is not JSON at character {error.pos + 1}: {error.msg}"
        raise ApiError(400, problem) from None


def validate(model: type[B], data: Any) -> B:
    """Validate parsed JSON against a model, or raise a 400 that names the bad field."""
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return model.model_validate(data)
    except ValidationError as errors:
        found = errors.errors(include_url=False, include_context=False)  # it holds tracebacks
        error = max(found, key=lambda each: len(each["loc"]))
        problem = error["msg"].removeprefix("Value error, ")
        if isinstance(error["input"], str | int | float) and error["type"] != "value_error":
            problem += f", not {orjson.dumps(error['input']).decode()[:60]}"
        raise invalid(
            _field_path(data, error["loc"], error["type"] == "missing"), problem
        ) from None


def _parse(raw: bytearray) -> Any:
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    return orjson.loads(
        _LONE_SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], raw)
    )


def _field_path(data: Any, location: Sequence[str | int], missing: bool) -> str:
    """Return a field's path in the client's JSON, without pydantic's names of union members."""
    path = ""
    for index, step in enumerate(location):
        if isinstance(step, int) and isinstance(data, list) and step < len(data):
            path += f"[{step}]"
            data = data[step]
        elif isinstance(data, dict) and (step in data or (missing and index == len(location) - 1)):
            path += f".{step}"
            data = data.get(step)
    return path.lstrip(".") or ".".join(map(str, location[:1])) or "the body"
