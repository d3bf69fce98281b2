"""Reads a request's body in blocks, and decompresses each only when it is asked for.

aiohttp would decompress ahead, into megabytes of buffers for each body that waits for memory. It
would also decompress all the rest of a body that has been refused.
"""

from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.compression_utils import ZLibDecompressor, ZSTDDecompressor

from gateway.http.errors import ApiError

_BLOCK_BYTES = 2**17
_ZLIB_METHOD = 8  # in the first byte of zlib's header, which some clients leave out


async def decompressed_blocks(request: web.Request) -> AsyncIterator[bytes]:
    """Yield the body's bytes as they arrive, decompressed if need be."""
    decompressor = None
    async for data in request.content.iter_any():
        if not is_compressed(request):
            yield data
            continue
        if decompressor is None:
            decompressor = _decompressor_for(_encoding_of(request), data)
        yield _decompress(decompressor, data)
        while decompressor.data_available:
            yield _decompress(decompressor, b"")


def is_compressed(request: web.Request) -> bool:
    """Return whether Content-Encoding names a compression. Some clients name a charset there."""
    return _encoding_of(request) in ("gzip", "deflate", "zstd", "br")


def _encoding_of(request: web.Request) -> str:
    return request.headers.get("Content-Encoding", "").strip().lower()


def _decompressor_for(encoding: str, first_block: bytes) -> ZLibDecompressor | ZSTDDecompressor:
    if encoding == "br":
        raise ApiError(400, "the Content-Encoding br is not supported; use gzip or zstd")
    if encoding == "zstd":
        return ZSTDDecompressor()
    lacks_header = encoding == "deflate" and first_block[0] & 0xF != _ZLIB_METHOD
    return ZLibDecompressor(encoding, suppress_deflate_header=lacks_header)


def _decompress(decompressor: ZLibDecompressor | ZSTDDecompressor, data: bytes) -> bytes:
    try:
        return decompressor.decompress_sync(data, _BLOCK_BYTES)
    except Exception:  # each format's library has its own exception
        raise ApiError(400, "the body cannot be read; check its Content-Encoding") from None
