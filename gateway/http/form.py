"""Reads a request's body as a multipart form."""

import asyncio

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from gateway.http.body import body_timeout_error, check_body_size, grow_claim
from gateway.http.body_memory import Claim
from gateway.http.compression import is_compressed
from gateway.http.errors import ApiError

_MAX_FIELDS = 256
_TEXT_BYTES = 2**16  # the most in a field that is not a file
_BLOCK_BYTES = 2**18
_COPIES = 2  # of a file: the request's, and the one on its way to a worker


async def read_form(
    request: web.Request, seconds: float, claim: Claim
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return a form's text fields that are not empty, and its files, by name."""
    if request.content_type != "multipart/form-data":
        raise ApiError(400, "the body must be multipart/form-data, as with curl -F")
    if is_compressed(request):
        raise ApiError(400, "a form is read as it is; send it with no Content-Encoding")
    try:
        async with asyncio.timeout(seconds) as deadline:
            return await _read_parts(request, claim, deadline)
    except TimeoutError:
        raise body_timeout_error(seconds) from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise ApiError(400, "the body is not a well-formed multipart form") from None


async def _read_parts(
    request: web.Request, claim: Claim, deadline: asyncio.Timeout
) -> tuple[dict[str, str], dict[str, bytes]]:
    texts: dict[str, str] = {}
    files: dict[str, bytes] = {}
    n_bytes = n_fields = 0
    reader = await request.multipart()
    while (part := await reader.next()) is not None:
        n_fields += 1
        if not isinstance(part, BodyPartReader) or n_fields > _MAX_FIELDS:
            raise ApiError(400, f"a form has no nested parts, and at most {_MAX_FIELDS} fields")
        name = part.name or ""
        data = bytearray()
        while not part.at_eof():
            block = await part.read_chunk(_BLOCK_BYTES)
            data += block
            n_bytes += len(block)
            check_body_size(n_bytes)
            await grow_claim(claim, deadline, _COPIES * n_bytes)
        if part.filename is not None or name == "file":
            files[name] = bytes(data)
        elif len(data) > _TEXT_BYTES:
            raise ApiError(400, f"{name[:40]}: it is over the limit of {_TEXT_BYTES} bytes")
        elif data:
            texts[name] = data.decode(errors="replace")
    return texts, files
