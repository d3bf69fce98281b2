"""Downloads a file for a client, connecting only to addresses that are allowed."""

import socket
from collections.abc import Callable

import aiohttp
from aiohttp.abc import AbstractResolver

from gateway.http import limits

_REDIRECTS = 5
_HEADERS = {"User-Agent": "slotpool", "Accept": "image/*, audio/*, */*;q=0.5"}
_PRIVATE = "it leads to an address that is not public, which needs --media-allow-private-urls"


async def fetch(
    url: str, allows: Callable[[str], bool], resolver: AbstractResolver | None = None
) -> bytes:
    """Download a URL, or raise ValueError. `allows` says whether an IP address may be used.

    Each address is checked when its socket is made. So no redirect, no other notation of an address
    and no second answer from DNS can get around the check.
    """
    refused = []

    def guarded_socket(info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, (address, *_) = info
        if not allows(str(address)):
            refused.append(address)
            raise PermissionError(_PRIVATE)
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(resolver=resolver, socket_factory=guarded_socket)
    timeout = aiohttp.ClientTimeout(limits.URL_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout, headers=_HEADERS) as client,
            client.get(url, max_redirects=_REDIRECTS + 1) as response,
        ):
            return await _read_body(response)
    except TimeoutError:
        problem = f"it did not arrive within the limit of {limits.URL_SECONDS} s"
    except aiohttp.TooManyRedirects:
        problem = f"it has more than the limit of {_REDIRECTS} redirects"
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, UnicodeError):
        problem = "it, or where it redirects to, is not a valid http or https address"
    except aiohttp.ClientConnectorDNSError:
        problem = "its host was not found"
    except aiohttp.ClientSSLError:
        problem = "its host's certificate cannot be verified"
    except (aiohttp.ClientError, OSError):
        problem = _PRIVATE if refused else "the connection failed"
    raise _fetch_error(problem)


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    if response.status // 100 != 2:
        raise _fetch_error(f"its server answered HTTP {response.status}")
    too_large = _fetch_error(f"it is over the limit of {limits.URL_BYTES >> 20} MiB")
    if (response.content_length or 0) > limits.URL_BYTES:
        raise too_large
    body = bytearray()
    async for block in response.content.iter_any():
        body += block
        if len(body) > limits.URL_BYTES:
            raise too_large
    return bytes(body)


def _fetch_error(problem: str) -> ValueError:
    return ValueError(f"the URL cannot be fetched: {problem}")
