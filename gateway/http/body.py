"""A request's body: JSON whatever its Content-Type says, checked against a model."""

import asyncio
import codecs
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gateway.http import limits
from gateway.http.errors import ApiError, invalid

# JavaScript clients cut strings inside an emoji. A whole pair, or another escape, is passed over.
_LONE_SURROGATE = re.compile(
    rb"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F]\w\w)|.)", re.DOTALL
)


class Body(BaseModel):
    """Null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class ModelBody(Body):
    model: str = ""


B = TypeVar("B", bound=BaseModel)


async def read_json(request: web.Request, patience: float) -> Any:
    try:
        async with asyncio.timeout(patience):
            raw = (await request.read()).removeprefix(codecs.BOM_UTF8)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within the limit of {patience:g} s") from None
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(
            413, f"the body is over the limit of {limits.BODY_BYTES >> 20} MiB"
        ) from None
    except web.RequestPayloadError:
        raise ApiError(400, "the body cannot be read; check its Content-Encoding") from None
    try:
        data = _parse(raw)
    except orjson.JSONDecodeError as error:
        raise (
            _too_deep() if "depth" in error.msg else ApiError(400, f"the body is not JSON: {error}")
        ) from None
    if raw.count(b"[") + raw.count(b"{") > limits.NESTING:
        _check_nesting(data)
    return data


def validate(model: type[B], data: Any) -> B:
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return model.model_validate(data)
    except ValidationError as errors:
        error = max(errors.errors(include_url=False), key=lambda each: len(each["loc"]))
        problem = error["msg"].removeprefix("Value error, ")
        if isinstance(error["input"], str | int | float) and error["type"] != "value_error":
            problem += f", not {orjson.dumps(error['input']).decode()[:60]}"
        raise invalid(_path(data, error["loc"], error["type"] == "missing"), problem) from None


def _parse(raw: bytes) -> Any:
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    return orjson.loads(
        _LONE_SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], raw)
    )


def _check_nesting(data: Any) -> None:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(limits.NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"the body nests deeper than the limit of {limits.NESTING}")


def _path(data: Any, location: Sequence[str | int], missing: bool) -> str:
    """A field as the client wrote it. pydantic's location also names the members of unions."""
    path = ""
    for place, step in enumerate(location):
        if isinstance(step, int) and isinstance(data, list) and step < len(data):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (missing and place == len(location) - 1)):
            path, data = f"{path}.{step}", data.get(step)
    return path.lstrip(".") or ".".join(map(str, location[:1])) or "the body"
