"""The downloads that a router's clients start, stop and delete."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from gateway.config.router import ListedBy
from gateway.control.launcher.probes import download_model
from gateway.generation.catalog import ServedModel
from gateway.http.errors import ApiError, invalid
from gateway.routes.call import Service
from protocol.launch.facts import LaunchError
from protocol.launch.probes import DownloadProgress, DownloadRequest
from worker.models import downloads, hub_cache
from worker.models.errors import ModelError

log = logging.getLogger("slotpool")


class Downloads:
    """Runs each download in a probe, and sends its progress to /models/sse."""

    def __init__(self, service: Service, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a model has been added to their folder, or taken from it."""
        self._service = service
        self._on_change = on_change
        self._running: dict[str, asyncio.Task[None]] = {}

    async def start(self, order: DownloadRequest) -> None:
        """Begin a download, and return once its files are chosen. Raises ApiError."""
        _check_folder_is_given()
        if unknown := [kind for kind in order.sidecars if kind not in downloads.SIDECARS]:
            kinds = ", ".join(downloads.SIDECARS)
            raise invalid("sidecars", f"{unknown[0][:50]!r} is no kind; choose from {kinds}")
        self._check_downloadable(order.repo)
        progress = download_model(order)
        try:
            name = (await anext(progress)).name
            self._check_downloadable(name)
        except LaunchError as error:
            problem = f"{order.repo[:200]!r} resolves no file to download: {error}"
            raise invalid("model", problem) from None
        except ApiError:
            await progress.aclose()
            raise
        self._service.downloads[name] = "downloading"
        self._running[name] = asyncio.create_task(self._report_progress(name, progress))

    def stop(self, name: str) -> bool:
        """Cancel a download, and return whether it was running."""
        return name in self._running and self._running[name].cancel()

    async def delete(self, name: str, sidecar: str) -> None:
        """Delete a download, or only one kind of its sidecars. Raises ApiError."""
        _check_folder_is_given()
        model = self._find_listed(name)
        if model and model.config.source != ListedBy.CACHE:
            source = model.config.source
            raise invalid("model", f"{name} comes from {source}; only downloads are deleted")
        if sidecar and sidecar not in downloads.SIDECARS:
            raise invalid("sidecar", f"choose from {', '.join(downloads.SIDECARS)}")
        if self.stop(name):
            await asyncio.wait([self._running[name]])
        self._service.downloads.pop(name, None)
        try:
            await asyncio.to_thread(downloads.delete, name, sidecar)
        except downloads.ForeignDownloadError as error:
            raise ApiError(403, str(error), "model") from None
        except ModelError as error:
            raise ApiError(500, str(error)) from None
        self._on_change()

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _find_listed(self, name: str) -> ServedModel | None:
        return next((model for model in self._service.catalog.models if model.name == name), None)

    def _check_downloadable(self, name: str) -> None:
        if name in self._running:
            raise invalid("model", f"{name} is already downloading")
        if model := self._find_listed(name):
            source = model.config.source
            if source != ListedBy.CACHE:
                raise invalid("model", f"{name} comes from {source}, and is no download")
            if model.status in ("loading", "loaded"):
                raise invalid("model", f"{name} is running, unload it first")

    async def _report_progress(
        self, name: str, progress: AsyncGenerator[DownloadProgress, None]
    ) -> None:
        service = self._service
        files: dict[str, dict[str, int]] = {}
        try:
            async with aclosing(progress):
                async for each in progress:
                    # A new dictionary, as a listener may not have sent the last one yet.
                    files = files | {each.file: {"done": each.done, "total": each.total}}
                    service.notify(name, "download_progress", {"progress": files})
        except LaunchError as error:
            log.error("the download of %s failed: %s", name, error)
            self._mark_incomplete(name, {"error": str(error)})
        except asyncio.CancelledError:
            self._mark_incomplete(name, {"stopped": True})
            raise
        else:
            del self._running[name]
            del service.downloads[name]
            self._on_change()
            service.notify(name, "download_finished")

    def _mark_incomplete(self, name: str, details: dict[str, Any]) -> None:
        del self._running[name]
        self._service.downloads[name] = "incomplete"
        repo = name.partition(":")[0]
        with suppress(ModelError):
            hub_cache.delete_abandoned(downloads.repo_cache_folder(repo))
        self._service.notify(name, "download_failed", details)


def _check_folder_is_given() -> None:
    if not downloads.is_folder_configured():
        raise ApiError(400, "set LLAMA_CACHE to the folder in which models may be added or deleted")
