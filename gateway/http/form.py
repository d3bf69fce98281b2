"""Reads a request's body as a multipart form."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from gateway.http.body import body_timeout_error, check_body_size, grow_claim
from gateway.http.body_memory import Claim
from gateway.http.compression import is_compressed
from gateway.http.errors import ApiError, invalid

T = TypeVar("T")

_MAX_FIELDS = 256
_TEXT_BYTES = 2**16  # the most in a field that is not a file
_BLOCK_BYTES = 2**18
_COPIES = 2  # of a file: the request's, and the one on its way to a worker


async def read_form(
    request: web.Request, seconds: float, claim: Claim
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return a form's text fields that are not empty, and its files, by name."""
    with _reading_form(request, seconds):
        async with asyncio.timeout(seconds) as deadline:
            return await _read_parts(request, claim, deadline)


async def read_form_with_upload(
    request: web.Request, seconds: float, receive: Callable[[BodyPartReader], Awaitable[T]]
) -> tuple[dict[str, str], T]:
    """Return a form's text fields, and what `receive` makes of its field `file` as it arrives.

    The timeout is for the text fields on each side of the file.
    """
    texts: dict[str, str] = {}
    with _reading_form(request, seconds):
        parts = _iterate_parts(request)
        upload = await asyncio.wait_for(_read_texts_until_file(parts, texts), seconds)
        if upload is None:
            raise invalid("file", "it is missing; send it as with curl -F file=@batch.jsonl")
        received = await receive(upload)
        if await asyncio.wait_for(_read_texts_until_file(parts, texts), seconds):
            raise invalid("file", "send one at a time")
    return texts, received


async def read_part_blocks(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(_BLOCK_BYTES)


@contextmanager
def _reading_form(request: web.Request, seconds: float) -> Iterator[None]:
    """Check that a body is a form, and turn the errors of reading it into those for a client."""
    if request.content_type != "multipart/form-data":
        raise ApiError(400, "the body must be multipart/form-data, as with curl -F")
    if is_compressed(request):
        raise ApiError(400, "a form is read as it is; send it with no Content-Encoding")
    try:
        yield
    except TimeoutError:
        raise body_timeout_error(seconds) from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise ApiError(400, "the body is not a well-formed multipart form") from None


async def _iterate_parts(request: web.Request) -> AsyncIterator[BodyPartReader]:
    n_fields = 0
    reader = await request.multipart()
    while (part := await reader.next()) is not None:
        n_fields += 1
        if not isinstance(part, BodyPartReader) or n_fields > _MAX_FIELDS:
            raise ApiError(400, f"a form has no nested parts, and at most {_MAX_FIELDS} fields")
        yield part


async def _read_texts_until_file(
    parts: AsyncIterator[BodyPartReader], texts: dict[str, str]
) -> BodyPartReader | None:
    async for part in parts:
        if part.name == "file":
            return part
        name = part.name or ""
        data = bytearray()
        async for block in read_part_blocks(part):
            data += block
            _check_text_size(name, len(data))
        if text := data.decode(errors="replace").strip():
            texts[name] = text
    return None


def _check_text_size(name: str, n_bytes: int) -> None:
    if n_bytes > _TEXT_BYTES:
        raise ApiError(400, f"{name[:40]}: it is over the limit of {_TEXT_BYTES} bytes")


async def _read_parts(
    request: web.Request, claim: Claim, deadline: asyncio.Timeout
) -> tuple[dict[str, str], dict[str, bytes]]:
    texts: dict[str, str] = {}
    files: dict[str, bytes] = {}
    n_bytes = 0
    async for part in _iterate_parts(request):
        name = part.name or ""
        data = bytearray()
        async for block in read_part_blocks(part):
            data += block
            n_bytes += len(block)
            check_body_size(n_bytes)
            await grow_claim(claim, deadline, _COPIES * n_bytes)
        if part.filename is not None or name == "file":
            files[name] = bytes(data)
        elif data:
            _check_text_size(name, len(data))
            texts[name] = data.decode(errors="replace")
    return texts, files
