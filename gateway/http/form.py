"""A request's body as a multipart form."""

import asyncio

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from gateway.http import limits
from gateway.http.body import grow_claim
from gateway.http.body_memory import Claim
from gateway.http.compression import is_compressed
from gateway.http.errors import ApiError

_FIELDS, _TEXT_BYTES, _BLOCK_BYTES = 256, 2**16, 2**18
_COPIES = 2  # of a file: the request's, and the one on its way to a worker


async def read_form(
    request: web.Request, patience: float, claim: Claim
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Its texts that are not empty, and its files."""
    if request.content_type != "multipart/form-data":
        raise ApiError(400, "the body must be multipart/form-data, as with curl -F")
    if is_compressed(request):
        raise ApiError(400, "a form is read as it is; send it with no Content-Encoding")
    try:
        async with asyncio.timeout(patience) as deadline:
            return await _read_parts(request, claim, deadline)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within the limit of {patience:g} s") from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise ApiError(400, "the body is not a well-formed multipart form") from None


async def _read_parts(
    request: web.Request, claim: Claim, deadline: asyncio.Timeout
) -> tuple[dict[str, str], dict[str, bytes]]:
    texts: dict[str, str] = {}
    files: dict[str, bytes] = {}
    reader, n_bytes, n_fields = await request.multipart(), 0, 0
    while (part := await reader.next()) is not None:
        if not isinstance(part, BodyPartReader) or (n_fields := n_fields + 1) > _FIELDS:
            raise ApiError(400, f"a form has no nested parts, and at most {_FIELDS} fields")
        name, data = part.name or "", bytearray()
        while not part.at_eof():
            data += (block := await part.read_chunk(_BLOCK_BYTES))
            if (n_bytes := n_bytes + len(block)) > limits.BODY_BYTES:
                raise ApiError(413, f"the body is over the limit of {limits.BODY_BYTES >> 20} MiB")
            await grow_claim(claim, deadline, _COPIES * n_bytes)
        if part.filename is not None or name == "file":
            files[name] = bytes(data)
        elif len(data) > _TEXT_BYTES:
            raise ApiError(400, f"{name[:40]}: it is over the limit of {_TEXT_BYTES} bytes")
        elif data:
            texts[name] = data.decode(errors="replace")
    return texts, files
