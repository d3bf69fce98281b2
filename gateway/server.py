"""The HTTP server: opens its sockets, announces that it is ready, and drains."""

import asyncio
import errno
import ipaddress
import logging
import shlex
import socket
import ssl
import time

import orjson
from aiohttp import web

from gateway.config.settings import ServerSettings
from gateway.generation.catalog import ServedModel
from gateway.generation.defaults import find_bad_default
from gateway.generation.reasoning_control import ControlledChats
from gateway.http.app import make_app
from gateway.http.request_log import without_bad_headers
from gateway.http.stream_registry import STREAMS, StreamRegistry
from gateway.pool.errors import Unavailable
from gateway.routes.call import Service
from gateway.routes.llamacpp.control import CHATS
from gateway.routes.table import ROUTES
from protocol.model import Purpose

log = logging.getLogger("slotpool")

_POLL_SECONDS = 0.02
_ACCEPTED_SECONDS = 0.5  # for a connection that was just accepted, or answered, to send a request
_BACKLOG = 4096
_EXAMPLES: dict[Purpose, tuple[str, dict[str, object]]] = {
    Purpose.COMPLETION: ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    Purpose.EMBEDDING: ("embeddings", {"input": "Hello!"}),
    Purpose.RERANK: ("rerank", {"query": "A fruit", "documents": ["A car", "A pear"]}),
}


class StartError(Exception):
    """The server cannot start. The message is written for the operator."""


class Server:
    """Serves the routes on each --host. Call `open`, `announce`, `drain` and `close` in turn."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        logging.getLogger("aiohttp.server").addFilter(without_bad_headers)
        app = make_app(service, ROUTES)
        app[STREAMS] = StreamRegistry()
        app[CHATS] = ControlledChats()
        self._runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,  # see gateway/http/compression.py
            handler_cancellation=True,  # a client that leaves frees its place
            keepalive_timeout=service.settings.client_timeout,  # also the time to send the headers
            shutdown_timeout=0.5,
        )

    async def _listen(self) -> None:
        settings = self._settings
        for host in settings.hosts:
            try:
                await self._make_site(host, self._tls_context).start()
            except UnicodeError:
                raise StartError(f"--host {host}: it is not a host name") from None
            except OSError as error:
                why = error.strerror
                if error.errno == errno.EADDRINUSE:
                    why = "it is already in use; choose another with --port"
                raise StartError(f"cannot listen on {host} port {settings.port}: {why}") from None
            if host in settings.wide_hosts and not self._service.keyring.needs_key:
                log.warning(
                    "listening on %s with no --api-key: anyone who reaches it can use it", host
                )

    def _make_site(self, host: str, tls_context: ssl.SSLContext | None) -> web.BaseSite:
        settings = self._settings
        runner = self._runner
        if host.endswith(".sock"):
            return web.UnixSite(runner, host, ssl_context=tls_context, backlog=_BACKLOG)
        # Beside another address, :: leaves IPv4 to that one, as the event loop's own sockets do.
        alone = sum(not each.endswith(".sock") for each in settings.hosts) == 1
        if alone and _is_any_ipv6(host) and socket.has_dualstack_ipv6():
            both = socket.create_server(
                ("::", settings.port),
                family=socket.AF_INET6,
                reuse_port=settings.reuse_port,
                dualstack_ipv6=True,
            )
            return web.SockSite(runner, both, ssl_context=tls_context, backlog=_BACKLOG)
        return web.TCPSite(
            runner,
            host.strip("[]"),
            settings.port,
            ssl_context=tls_context,
            backlog=_BACKLOG,
            reuse_port=settings.reuse_port,
        )

    async def open(self) -> None:
        """Start to listen. With --reuse-port other servers answer meanwhile, so `announce` does."""
        await self._runner.setup()
        self._tls_context = _load_tls(self._settings)
        if not self._settings.reuse_port:
            await self._listen()
            log.debug("listening on %s", self._url())

    async def announce(self, started: asyncio.Event) -> None:
        """Wait until the first models are ready, check their flags, and print a command to try."""
        service = self._service
        await started.wait()
        while not self._is_ready():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        ready = [model for model in service.catalog.models if model.pool.ready]
        if not service.router:
            for model in ready:
                if problem := await find_bad_default(model):
                    raise StartError(problem)
        if service.draining:
            return
        if self._settings.reuse_port:
            await self._listen()
        for model in ready:
            log.info(
                "serving %s on %d worker(s), with up to %d tokens a slot",
                model.name,
                len(model.pool.workers.present),
                model.info.n_ctx,
            )
        if service.router:
            names = [model.name for model in service.catalog.models]
            log.info("%d model(s) load on demand: %s", len(names), ", ".join(names))
        self._print_example(next(iter(ready or service.catalog.models), None))

    def _print_example(self, model: ServedModel | None) -> None:
        purpose = model.purpose if model else None
        route, body = _EXAMPLES[purpose or Purpose.COMPLETION]
        if not self._service.router:
            example = f"/v1/{route} -d {_quote_json(body)}"
        elif model:
            example = f"/v1/{route} -d {_quote_json({'model': model.name} | body)}"
        else:
            example = "/models"
        options = ""
        if self._service.keyring.needs_key:
            options += ' -H "Authorization: Bearer $KEY"'
        address = self._runner.addresses[0]
        if isinstance(address, str):
            options += f" --unix-socket {address}"
        print(f"slotpool is ready at {self._url()}. Try:")
        print(f"  curl{options} {self._url()}{example}", flush=True)

    async def drain(self) -> None:
        """Refuse new work, and wait for the running requests until --drain-timeout.

        The port stays open, so that a load balancer sees readiness fail and liveness hold. A shared
        port is closed, as the kernel would go on giving this server connections.

        A balancer of connections, such as a Kubernetes Service, leaves open ones on this server.
        So each of those may bring one more request, until half of the time is up.
        """
        service = self._service
        timeout = service.settings.drain_timeout
        log.info("draining %d request(s); a second signal ends it now", service.n_working)
        service.draining = True
        if self._settings.reuse_port:
            for site in list(self._runner.sites):
                await site.stop()
            await asyncio.sleep(_ACCEPTED_SECONDS)
        assert self._runner.server
        service.kept_connections = set(self._runner.server.connections)
        await self._wait_until_idle(timeout / 2)
        service.kept_connections = set()
        await self._wait_until_idle(timeout / 2)

    async def _wait_until_idle(self, seconds: float) -> None:
        """Wait for the running requests, and a moment longer if a kept connection is open."""
        service = self._service
        assert self._runner.server
        busy_at = time.monotonic()
        deadline = busy_at + seconds
        while (now := time.monotonic()) < deadline:
            if service.n_working:
                busy_at = now
            is_quiet = now - busy_at > _ACCEPTED_SECONDS
            may_get_more = not service.kept_connections.isdisjoint(self._runner.server.connections)
            if not service.n_working and (is_quiet or not may_get_more):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        """Fail the requests that are left, and close the sockets."""
        for model in self._service.pool.models.values():
            error = Unavailable("the server was shut down before this request ended")
            model.fail_all(error)
            model.load_queue.refuse_waiting(error)
        await self._runner.cleanup()

    def _is_ready(self) -> bool:
        models = list(self._service.catalog.models)
        needed = [model for model in models if not model.is_missing()]
        done = all(model.pool.ready or not model.pool.load_queue.is_open for model in needed)
        return bool(self._service.router or (needed and done))

    def _url(self) -> str:
        address = self._runner.addresses[0]
        settings = self._settings
        scheme = "https" if settings.ssl_cert_file else "http"
        if isinstance(address, str):
            return f"{scheme}://localhost{settings.api_prefix}"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
        if ":" in host:
            host = f"[{host}]"
        return f"{scheme}://{host}:{address[1]}{settings.api_prefix}"


def _quote_json(body: object) -> str:
    return shlex.quote(orjson.dumps(body).decode())


def _load_tls(settings: ServerSettings) -> ssl.SSLContext | None:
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
