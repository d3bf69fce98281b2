"""Changes to a running server: reloads, and the router's orders."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from gateway.configuration import Configuration
from gateway.http.errors import ApiError, invalid
from gateway.pool.model import Admission
from gateway.routes.call import Service
from protocol.presence import Presence
from worker.launcher.downloading import DownloadNews, DownloadOrder, download
from worker.launcher.facts import LaunchError
from worker.launcher.launcher import Launcher
from worker.models import downloads
from worker.models.errors import ModelError
from worker.settings.flags import SettingsError
from worker.settings.router import ListedBy

log = logging.getLogger("slotpool")

_AT_REST = (Presence.UNLOADED, Presence.SLEEPING, Presence.FAILED)


class Control:
    def __init__(
        self, arguments: Sequence[str], first: Configuration, service: Service, launcher: Launcher
    ) -> None:
        self._arguments, self._service, self._launcher = arguments, service, launcher
        self._first = self._now = self._seen = first  # `_seen` is as the files last were
        self._tasks: set[asyncio.Task[None]] = set()
        self._downloads: dict[str, asyncio.Task[None]] = {}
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
        if name in self._downloads:
            self._downloads[name].cancel()
        else:
            self._launcher.unload(name)

    async def download(self, repo: str, sidecars: Sequence[str]) -> None:
        """Returns once the files are chosen."""
        _check_folder_is_given()
        if unknown := [kind for kind in sidecars if kind not in downloads.SIDECARS]:
            kinds = ", ".join(downloads.SIDECARS)
            raise invalid("sidecars", f"{unknown[0][:50]!r} is no kind; choose from {kinds}")
        self._check_downloadable(repo)
        news = download(DownloadOrder(repo, tuple(sidecars), self._now.hub_token))
        try:
            self._check_downloadable(name := (await anext(news)).name)
        except LaunchError as error:
            problem = f"{repo[:200]!r} resolves no file to download: {error}"
            raise invalid("model", problem) from None
        except ApiError:
            await news.aclose()
            raise
        self._service.downloads[name] = "downloading"
        self._downloads[name] = self._begin(self._follow(name, news))

    async def delete(self, name: str, sidecar: str) -> None:
        _check_folder_is_given()
        offer = self._now.offers.get(name)
        if offer and offer.source != ListedBy.CACHE:
            raise invalid("model", f"{name} comes from {offer.source}; only downloads are deleted")
        if sidecar and sidecar not in downloads.SIDECARS:
            raise invalid("sidecar", f"choose from {', '.join(downloads.SIDECARS)}")
        if running := self._downloads.get(name):
            running.cancel()
            await asyncio.wait([running])
        self._service.downloads.pop(name, None)
        try:
            await asyncio.to_thread(downloads.delete, name, sidecar)
        except ModelError as error:
            raise ApiError(500, str(error)) from None
        self._list_downloads()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _reload(self) -> bool:
        """Returns whether the keys changed. After a SettingsError, nothing has."""
        try:
            edited = Configuration.read(self._arguments)
            self._now, self._seen = self._now.taking(edited), edited
        except SettingsError as error:
            self._service.reload_error = str(error)
            raise
        self._service.reload_error = ""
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
        new_keys = self._present(configuration)
        self._launcher.apply(configuration.models, configuration.router)
        return new_keys

    def _present(self, configuration: Configuration) -> bool:
        service, settings, router = self._service, configuration.settings, configuration.router
        service.settings, service.autoloads = settings, not router or router.autoload
        admission = Admission(settings.max_queue, settings.queue_timeout)
        service.pool.configure(configuration.offers, admission, settings.drain_timeout)
        service.catalog.present(configuration.offers, configuration.fallback)
        return service.set_keys(settings, configuration.keys)

    def _check_downloadable(self, name: str) -> None:
        if name in self._downloads:
            raise invalid("model", f"{name} is already downloading")
        if offer := self._now.offers.get(name):
            if offer.source != ListedBy.CACHE:
                raise invalid("model", f"{name} comes from {offer.source}, and is no download")
            if self._service.pool.models[name].gate.presence not in _AT_REST:
                raise invalid("model", f"{name} is running, unload it first")

    async def _follow(self, name: str, news: AsyncGenerator[DownloadNews, None]) -> None:
        service = self._service
        files: dict[str, dict[str, int]] = {}
        try:
            async with aclosing(news):
                async for each in news:
                    files = files | {each.file: {"done": each.done, "total": each.total}}
                    service.notify(name, "download_progress", {"progress": files})
        except LaunchError as error:
            log.error("the download of %s failed: %s", name, error)
            self._give_up(name, {"error": str(error)})
        except asyncio.CancelledError:
            self._give_up(name, {"stopped": True})
            raise
        else:
            del self._downloads[name], service.downloads[name]
            self._list_downloads()
            service.notify(name, "download_finished")

    def _give_up(self, name: str, why: dict[str, Any]) -> None:
        del self._downloads[name]
        self._service.downloads[name], repo = "incomplete", name.partition(":")[0]
        if not any(other.partition(":")[0] == repo for other in self._downloads):
            with suppress(ModelError):  # the hub's client never resumes from them
                downloads.delete_unfinished(repo)
        self._service.notify(name, "download_failed", why)

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _check_folder_is_given() -> None:
    if not downloads.is_given():
        raise ApiError(400, "set LLAMA_CACHE to the folder in which models may be added or deleted")
