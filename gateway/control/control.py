"""Changes to a running server: reloads, and the commands that a router's clients give."""

import asyncio
import logging
from collections.abc import Sequence

from gateway.config.flags import SettingsError
from gateway.control.configuration import Configuration
from gateway.control.downloads import Downloads
from gateway.control.launcher.launcher import Launcher
from gateway.generation.catalog import Catalog
from gateway.http.errors import ApiError
from gateway.pool.admission import QueueLimits
from gateway.pool.pool import Pool
from gateway.routes.call import Service
from protocol.launch.probes import DownloadRequest

log = logging.getLogger("slotpool")

_NOT_RELOADED = "nothing was reloaded, and the old settings and keys still hold: %s"


class Control:
    """Builds the `Service`, and applies each configuration to it and to the launcher."""

    def __init__(
        self, arguments: Sequence[str], first: Configuration, pool: Pool, launcher: Launcher
    ) -> None:
        self._arguments = arguments
        self._launcher = launcher
        self._first = first
        self._last_read = first  # with the edits that need a restart
        self._current = first  # without them
        self._loads = first.loads()
        is_router = first.router is not None
        catalog = Catalog(
            pool, first.model_configs, first.fallback, self._loads.names, on_demand=is_router
        )
        self.service = Service(first.settings, pool, catalog, launcher, self if is_router else None)
        self._downloads = Downloads(self.service, self._relist_downloads)
        self._reloads: set[asyncio.Task[None]] = set()
        self._configure_service()

    @property
    def max_models(self) -> int:
        return self._current.host_policy.max_models

    def handle_sighup(self) -> bool:
        """Apply any edits. Return True if there were none, as all workers are then replaced."""
        previous = self._last_read
        try:
            keys_changed = self._read_and_apply()
        except SettingsError as error:
            log.error(_NOT_RELOADED, error)
            return False
        if keys_changed:
            self._log_keys("applied %d key(s); to replace the workers too, send SIGHUP again")
        elif self._last_read == previous:
            return True
        self._reload_changed_models(quietly=keys_changed)
        return False

    def apply_edits(self) -> None:
        """Apply any edits, for SIGUSR1. Only a model that has changed gets new workers."""
        try:
            keys_changed = self._read_and_apply()
        except SettingsError as error:
            log.error(_NOT_RELOADED, error)
            return
        if keys_changed:
            self._log_keys("applied %d key(s)")
        self._reload_changed_models(quietly=True)

    def reload(self) -> None:
        """Apply any edits, for GET /models?reload=1."""
        try:
            self._read_and_apply()
        except SettingsError as error:
            raise ApiError(400, f"nothing was reloaded: {error}") from None
        self._reload_changed_models(quietly=True)

    def load(self, name: str) -> None:
        self._launcher.load(name)

    def unload(self, name: str) -> None:
        """Stop the model's download if one is running, and otherwise unload it."""
        if not self._downloads.stop(name):
            self._launcher.unload(name)

    async def download(self, repo: str, sidecars: Sequence[str]) -> None:
        await self._downloads.start(DownloadRequest(repo, tuple(sidecars), self._current.hub_token))

    async def delete(self, name: str, sidecar: str) -> None:
        await self._downloads.delete(name, sidecar)

    async def close(self) -> None:
        """Cancel the downloads and the reloads."""
        await self._downloads.close()
        for task in self._reloads:
            task.cancel()
        await asyncio.gather(*self._reloads, return_exceptions=True)

    def _read_and_apply(self) -> bool:
        """Apply the files as they are, and return whether the keys changed.

        After a SettingsError, nothing has changed.
        """
        try:
            edited = Configuration.read(self._arguments)
            self._current = self._current.with_edits(edited)
        except SettingsError as error:
            self.service.record_reload(str(error))
            raise
        self.service.record_reload()
        edited.log_passed_over(already_logged=self._last_read.passed_over)
        self._last_read = edited
        if flags := self._first.flags_needing_restart(edited):
            log.warning("a change to %s needs a restart", ", ".join(flags))
        self.service.notify("*", "models_reload")
        return self._apply_current()

    def _log_keys(self, message: str) -> None:
        n_keys = len(self.service.keyring.callers)
        log.info(message, n_keys)
        if not n_keys:
            log.warning(
                "no key is left, so all that needed one is refused; add one before a restart"
            )

    def _relist_downloads(self) -> None:
        """List the downloads again. Edits to the files that name models wait for a reload."""
        try:
            found = Configuration.read(self._arguments)
        except SettingsError as error:
            log.error("the downloads are listed at the next reload: %s", error)
            return
        self._current = self._current.with_downloads_of(found)
        self._last_read = self._current
        self._apply_current()
        self._reload_changed_models(quietly=True)

    def _apply_current(self) -> bool:
        """Configure the service and the launcher, and return whether the keys changed."""
        self._loads = self._current.loads(set(self._loads.names.values()))
        keys_changed = self._configure_service()
        self._launcher.configure(self._loads.models, self._current.host_policy)
        return keys_changed

    def _configure_service(self) -> bool:
        """Give the service its settings, models and keys, and return whether the keys changed."""
        service = self.service
        current = self._current
        settings = current.settings
        limits = QueueLimits(settings.max_queue, settings.queue_timeout)
        service.pool.configure(self._loads.names.values(), limits, settings.drain_timeout)
        service.catalog.configure(current.model_configs, current.fallback, self._loads.names)
        return service.configure(settings, current.keys, autoloads=current.host_policy.autoload)

    def _reload_changed_models(self, *, quietly: bool) -> None:
        task = asyncio.create_task(self._launcher.reload(everything=False, quietly=quietly))
        self._reloads.add(task)
        task.add_done_callback(self._reloads.discard)
