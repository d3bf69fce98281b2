"""Changes to a running server: reloads, and the router's orders."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any

from gateway.config.flags import SettingsError
from gateway.config.router import ListedBy
from gateway.control.configuration import Configuration
from gateway.control.downloads import Downloads
from gateway.control.launcher.launcher import Launcher
from gateway.http.errors import ApiError
from gateway.pool.model import Admission
from gateway.routes.call import Service
from protocol.launch.probes import DownloadOrder

log = logging.getLogger("slotpool")


class Control:
    def __init__(
        self, arguments: Sequence[str], first: Configuration, service: Service, launcher: Launcher
    ) -> None:
        self._arguments, self._service, self._launcher = arguments, service, launcher
        self._first = self._now = self._seen = first  # `_seen` is as the files last were
        self._tasks: set[asyncio.Task[None]] = set()
        self._downloads = Downloads(service, self._list_downloads)
        self._loads = first.loads()
        service.host = launcher
        self._present(first)

    @property
    def max_models(self) -> int:
        return self._now.router.most if self._now.router else 0

    def hang_up(self) -> bool:
        """Returns whether all workers are to be replaced, as they are when nothing was edited."""
        seen = self._seen
        try:
            new_keys = self._reload()
        except SettingsError as error:
            log.error("nothing was reloaded, and the old settings and keys still hold: %s", error)
            return False
        if new_keys:
            n_keys = len(self._service.keyring.callers)
            log.info("applied %d key(s); to replace the workers too, send SIGHUP again", n_keys)
            if not n_keys:
                log.warning(
                    "no key is left, so all that needed one is refused; add one before a restart"
                )
        if not new_keys and self._seen == seen:
            return True
        self._begin(self._launcher.roll(everything=False, quietly=new_keys))
        return False

    def reload(self) -> None:
        try:
            self._reload()
        except SettingsError as error:
            raise ApiError(400, f"nothing was reloaded: {error}") from None
        self._begin(self._launcher.roll(everything=False, quietly=True))

    def load(self, name: str) -> None:
        self._launcher.load(name)

    def unload(self, name: str) -> None:
        if not self._downloads.stop(name):
            self._launcher.unload(name)

    async def download(self, repo: str, sidecars: Sequence[str]) -> None:
        await self._downloads.start(DownloadOrder(repo, tuple(sidecars), self._now.hub_token))

    async def delete(self, name: str, sidecar: str) -> None:
        await self._downloads.delete(name, sidecar)

    async def close(self) -> None:
        await self._downloads.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _reload(self) -> bool:
        """Returns whether the keys changed. After a SettingsError, nothing has."""
        self._service.reloaded_at = time.time()
        known = self._seen.passed_over
        try:
            edited = Configuration.read(self._arguments)
            self._now, self._seen = self._now.taking(edited), edited
        except SettingsError as error:
            self._service.reload_error = str(error)
            raise
        self._service.reload_error = ""
        edited.log_passed_over(known)
        if flags := self._first.needing_restart(edited):
            log.warning("a change to %s needs a restart", ", ".join(flags))
        self._service.notify("*", "models_reload")
        return self._apply(self._now)

    def _list_downloads(self) -> None:
        """Their folder has changed. Edits to the files that name models wait for a reload."""
        try:
            found = Configuration.read(self._arguments)
        except SettingsError as error:
            log.error("the downloads are listed at the next reload: %s", error)
            return
        now = self._now
        offers = {n: o for n, o in now.offers.items() if o.source != ListedBy.CACHE}
        for name, offer in found.offers.items():
            if name in offers:
                offers[name] = replace(offers[name], sidecars=offer.sidecars)
            elif offer.source == ListedBy.CACHE:
                offers[name] = offer
        old, new = ({model.settings.name: model for model in c.models} for c in (now, found))
        models = [(new if o.source == ListedBy.CACHE else old)[n] for n, o in offers.items()]
        self._now = self._seen = replace(now, models=models, offers=offers)
        self._apply(self._now)
        self._begin(self._launcher.roll(everything=False, quietly=True))

    def _apply(self, configuration: Configuration) -> bool:
        self._loads = configuration.loads(set(self._loads.names.values()))
        new_keys = self._present(configuration)
        self._launcher.apply(self._loads.models, configuration.host_policy)
        return new_keys

    def _present(self, configuration: Configuration) -> bool:
        service, settings, router = self._service, configuration.settings, configuration.router
        service.settings, service.autoloads = settings, not router or router.autoload
        admission = Admission(settings.max_queue, settings.queue_timeout)
        service.body_memory.settings = settings
        service.pool.configure(self._loads.names.values(), admission, settings.drain_timeout)
        service.catalog.present(configuration.offers, configuration.fallback, self._loads.names)
        return service.set_keys(settings, configuration.keys)

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
