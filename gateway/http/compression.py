"""Read a request's body in blocks, and decompress each only when it is asked for.

aiohttp would decompress ahead, into megabytes of buffers for each body that waits for memory. It
would also decompress all the rest of a body that has been refused.
"""

from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.compression_utils import ZLibDecompressor, ZSTDDecompressor

from gateway.http.errors import ApiError

_BLOCK_BYTES = 2**17


async def decompressed_blocks(request: web.Request) -> AsyncIterator[bytes]:
    decompressor = _decompressor_for(request)
    async for data in request.content.iter_any():
        if decompressor is None:
            yield data
            continue
        yield _decompress(decompressor, data)
        while decompressor.data_available:
            yield _decompress(decompressor, b"")


def is_compressed(request: web.Request) -> bool:
    return _decompressor_for(request) is not None


def _decompressor_for(request: web.Request) -> ZLibDecompressor | ZSTDDecompressor | None:
    match request.headers.get("Content-Encoding", "").strip().lower():
        case "gzip" | "deflate" as encoding:
            return ZLibDecompressor(encoding)
        case "zstd":
            return ZSTDDecompressor()
        case "br":
            raise ApiError(400, "the Content-Encoding br is not supported; use gzip or zstd")
    return None  # some clients name a character set there


def _decompress(decompressor: ZLibDecompressor | ZSTDDecompressor, data: bytes) -> bytes:
    try:
        return decompressor.decompress_sync(data, _BLOCK_BYTES)
    except Exception:  # each format's library has its own
        raise ApiError(400, "the body cannot be read; check its Content-Encoding") from None
