"""Data URLs, files and downloads. Nothing here connects to anything but its own loopback server."""

import asyncio
import base64
import gzip
import os
import socket
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.abc import AbstractResolver

from gateway.config.settings import ServerSettings
from gateway.http import limits
from gateway.media.addresses import is_public
from gateway.media.fetch import fetch
from gateway.media.sources import read_source

DATA = b"\x89PNG" + bytes(range(256))
PLAIN = base64.b64encode(DATA).decode()


async def read(source, **settings):
    return await read_source(source, ServerSettings(**settings), "")


@pytest.mark.parametrize(
    "source",
    [
        PLAIN,
        f"data:image/png;base64,{PLAIN}",
        f" DATA:Image/JPG; charset=utf-8; BASE64, {PLAIN}\n",
        f"data:;base64,{PLAIN.rstrip('=')}",
        f"data:application/octet-stream;name=a.png;base64,{PLAIN}",
        f"data:image/png;base64,{base64.encodebytes(DATA).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{quote(PLAIN, safe='')}",
        f"data:image/png;base64,{base64.b64encode(DATA)}",
        f"data:image/jpeg;base64,data:image/png;base64,{PLAIN}",
        f"data:image/png,{PLAIN}",
        f"data:image/png,{quote(DATA)}",
    ],
    ids=range(12),
)
async def test_data_as_clients_write_it(source):
    assert await read(source) == DATA


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "empty"),
        ("data:image/png;base64,", "empty"),
        ("data:image/png;base64,abc$é", "not valid base64"),
        ("cat.png", "not valid base64"),
        ("blob:abc", "a blob: address"),
        ("file://cat.png", "--media-path"),
    ],
)
async def test_what_is_no_source_is_named(source, words):
    with pytest.raises(ValueError, match=words):
        await read(source)


@pytest.fixture
def folder(tmp_path):
    (root := tmp_path / "media" / "sub").mkdir(parents=True)
    (root / "a cat.png").write_bytes(DATA)
    (tmp_path / "media-secret").write_bytes(b"secret")
    (root / "in").symlink_to("a cat.png")
    (root / "out").symlink_to(tmp_path / "media-secret")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")
    return str(root.parent)


@pytest.mark.parametrize("name", ["sub/a cat.png", "sub/a%20cat.png", "sub/in", "{}/sub/in"])
async def test_a_file_in_the_folder_is_read(folder, name):
    assert await read(f"file://{name.format(folder)}", media_path=folder) == DATA


@pytest.mark.parametrize(
    "name",
    [
        "../media-secret",
        "%2e%2e/media-secret",
        "{}-secret",
        "sub/out",
        "sub/loop",
        "sub/pipe",
        "sub",
        "a%00",
    ],
)
async def test_nothing_else_is(folder, name):
    with pytest.raises(ValueError, match="has no readable file"):
        await read(f"file://{name.format(folder)}", media_path=folder)


def test_which_addresses_are_public():
    """As texts only."""
    private = """
        127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 224.0.0.1 240.0.0.1
        255.255.255.255 192.0.0.9 198.18.0.1 :: ::1 fd00::1 fe80::1%eth0 fec0::1 ff0e::1 ::10.0.0.1
        ::ffff:127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1 127.1 localhost
    """
    assert not [*filter(is_public, private.split())]
    assert all(map(is_public, ["1.2.3.4", "2600::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"]))


class Names(AbstractResolver):
    """Every name is the next of these addresses."""

    def __init__(self, *addresses):
        self._addresses = list(addresses)

    async def resolve(self, host, port=0, family=0):
        if not self._addresses:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        address = {"hostname": host, "host": self._addresses.pop(0), "port": port}
        return [address | {"family": socket.AF_INET, "proto": 0, "flags": socket.AI_NUMERICHOST}]

    async def close(self):
        pass


@pytest.fixture
async def site(aiohttp_server):
    """The same pages at 127.0.0.1, which plays the public address, and at 127.0.0.2."""

    async def page(request):
        visits.append(request.transport.get_extra_info("sockname")[0])
        match request.path:
            case "/go":
                raise web.HTTPFound(request.query.get("to", "/go"))
            case "/missing":
                raise web.HTTPNotFound
            case "/large":
                return web.Response(body=bytes(limits.URL_BYTES + 1))
            case "/bomb":
                packed = gzip.compress(bytes(limits.URL_BYTES + 1))
                return web.Response(body=packed, headers={"Content-Encoding": "gzip"})
            case "/slow":
                await asyncio.Future()
        return web.Response(body=DATA)

    visits, servers = [], []
    for host in ("127.0.0.1", "127.0.0.2"):
        (app := web.Application()).router.add_get("/{name}", page)
        servers.append(await aiohttp_server(app, host=host))
    return servers[0].port, servers[1].port, visits


def fetch_from(url, *addresses):
    return fetch(url, "127.0.0.1".__eq__, Names(*addresses))


async def test_a_download_follows_redirects(site):
    public, _, _ = site
    url = f"http://one.test:{public}/go?to=http://two.test:{public}/a"
    assert await fetch_from(url, "127.0.0.1", "127.0.0.1") == DATA


@pytest.mark.parametrize(
    ("url", "addresses"),
    [
        ("http://127.0.0.2:{1}/a", []),
        ("http://inner.test:{1}/a", ["127.0.0.2"]),
        ("http://127.0.0.1:{0}/go?to=http://127.0.0.2:{1}/a", []),
        ("http://127.0.0.1:{0}/go?to=/go?to=http://inner.test:{1}/a", ["127.0.0.2"]),
        ("http://same.test:{0}/go?to=http://same.test:{1}/a", ["127.0.0.1", "127.0.0.2"]),
    ],
)
async def test_no_way_leads_to_an_address_that_is_not_allowed(site, url, addresses):
    with pytest.raises(ValueError, match="--media-allow-private-urls"):
        await fetch_from(url.format(*site), *addresses)
    assert "127.0.0.2" not in site[2]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("missing", "HTTP 404"),
        ("large", "10 MiB"),
        ("bomb", "10 MiB"),
        ("slow", "did not arrive"),
        ("go", "5 redirects"),
        ("go?to=file:///a", "not a valid http"),
        ("go?to=http://unknown.test/", "host was not found"),
    ],
)
async def test_a_failed_download_says_why(site, monkeypatch, path, words):
    monkeypatch.setattr(limits, "URL_SECONDS", 0.2 if path == "slow" else 60)
    with pytest.raises(ValueError, match=words):
        await fetch_from(f"http://127.0.0.1:{site[0]}/{path}")


async def test_the_flags_decide_what_is_fetched(site):
    url = f"HTTP://127.0.0.1:{site[0]}/a"
    with pytest.raises(ValueError, match="not public"):
        await read(url)
    with pytest.raises(ValueError, match="--no-media-urls"):
        await read(url, media_urls=False, media_private_urls=True)
    assert not site[2]
    assert await read(url, media_private_urls=True) == DATA
