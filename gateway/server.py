"""The HTTP server: listen, say where, and drain."""

import asyncio
import errno
import ipaddress
import logging
import socket
import ssl
import time

import orjson
from aiohttp import web

from gateway.generation.defaults import fault_in_defaults
from gateway.http.app import make_app
from gateway.http.request_log import without_bad_headers
from gateway.pool.errors import Unavailable
from gateway.routes.call import Service
from gateway.routes.table import ROUTES
from gateway.settings import ServerSettings
from protocol.model import Purpose

log = logging.getLogger("slotpool")

_POLL_SECONDS = 0.02
_BACKLOG = 4096
_EXAMPLES = {
    Purpose.COMPLETION: ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    Purpose.EMBEDDING: ("embeddings", {"input": "Hello!"}),
    Purpose.RERANK: ("rerank", {"query": "A fruit", "documents": ["A car", "A pear"]}),
}


class StartError(Exception):
    pass


class Server:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        logging.getLogger("aiohttp.server").addFilter(without_bad_headers)
        self._runner = web.AppRunner(
            make_app(service, ROUTES),
            access_log=None,
            handler_cancellation=True,  # a client that leaves frees its place
            keepalive_timeout=service.settings.client_timeout,  # also the time to send the headers
            shutdown_timeout=0.5,
        )

    async def listen(self) -> None:
        settings = self._settings
        secure = _tls(settings)
        await self._runner.setup()
        for host in settings.hosts:
            try:
                await self._site(host, secure).start()
            except UnicodeError:
                raise StartError(f"--host {host}: it is not a host name") from None
            except OSError as error:
                in_use = error.errno == errno.EADDRINUSE
                why = (
                    "it is already in use; choose another with --port" if in_use else error.strerror
                )
                raise StartError(f"cannot listen on {host} port {settings.port}: {why}") from None
            if not (_is_local(host) or self._service.keyring.needs_key):
                log.warning(
                    "listening on %s with no --api-key: anyone who reaches it can use it", host
                )

    def _site(self, host: str, secure: ssl.SSLContext | None) -> web.BaseSite:
        settings, runner = self._settings, self._runner
        if host.endswith(".sock"):
            return web.UnixSite(runner, host, ssl_context=secure, backlog=_BACKLOG)
        # Beside another address, :: leaves IPv4 to that one, as the event loop's own sockets do.
        alone = sum(not each.endswith(".sock") for each in settings.hosts) == 1
        if alone and _is_any_ipv6(host) and socket.has_dualstack_ipv6():
            both = socket.create_server(
                ("::", settings.port),
                family=socket.AF_INET6,
                reuse_port=settings.reuse_port,
                dualstack_ipv6=True,
            )
            return web.SockSite(runner, both, ssl_context=secure, backlog=_BACKLOG)
        return web.TCPSite(
            runner,
            host.strip("[]"),
            settings.port,
            ssl_context=secure,
            backlog=_BACKLOG,
            reuse_port=settings.reuse_port,
        )

    async def announce(self) -> None:
        """Once every model is ready, print a command to try."""
        models = self._service.pool.models
        log.debug("listening on %s", self._url())
        while not (models and all(model.ready for model in models.values())):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        for model in list(self._service.catalog.models):
            if fault := await fault_in_defaults(model):
                raise StartError(fault)
        first = next(iter(self._service.catalog.models))
        route, body = _EXAMPLES[first.info.purpose]
        for model in self._service.catalog.models:
            log.info(
                "serving %s on %d worker(s), with up to %d tokens a slot",
                *(model.name, len(model.pool.workers), model.info.n_ctx),
            )
        options = ' -H "Authorization: Bearer $KEY"' * self._service.keyring.needs_key
        if isinstance(address := self._runner.addresses[0], str):
            options += f" --unix-socket {address}"
        print(f"slotpool is ready at {self._url()}. Try:")
        print(
            f"  curl{options} {self._url()}/v1/{route} -d '{orjson.dumps(body).decode()}'",
            flush=True,
        )

    async def drain(self) -> None:
        """The port stays open, so that a load balancer sees readiness fail and liveness hold."""
        service, deadline = self._service, time.monotonic() + self._settings.drain_timeout
        service.draining = True
        log.info("draining %d request(s); a second signal ends it now", service.n_working)
        while service.n_working and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        for model in self._service.pool.models.values():
            model.abandon(Unavailable("the server was shut down before this request ended"))
        await self._runner.cleanup()

    def _url(self) -> str:
        address, settings = self._runner.addresses[0], self._settings
        scheme = "https" if settings.ssl_cert_file else "http"
        if isinstance(address, str):
            return f"{scheme}://localhost{settings.api_prefix}"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
        return (
            f"{scheme}://{f'[{host}]' if ':' in host else host}:{address[1]}{settings.api_prefix}"
        )


def _tls(settings: ServerSettings) -> ssl.SSLContext | None:
    certificate, key = settings.ssl_cert_file, settings.ssl_key_file
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise StartError("TLS needs both --ssl-cert-file and --ssl-key-file")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise StartError(
            f"cannot use --ssl-cert-file {certificate} with --ssl-key-file {key}: {error}"
        ) from None
    return context


def _is_any_ipv6(host: str) -> bool:
    try:
        return ipaddress.IPv6Address(host.strip("[]")).is_unspecified
    except ValueError:
        return False


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".sock")
