"""A model as the configuration describes it, before any of its own files is opened."""

import os
from dataclasses import dataclass, field, replace

from gateway.config.flags import Given, build
from gateway.config.policy import ModelPolicy
from gateway.config.router import Provenance
from gateway.control.launcher import probes
from protocol.launch.facts import LaunchError
from protocol.launch.model import ModelSettings


@dataclass(frozen=True, slots=True)
class ListedModel:
    """A model that the launcher is to serve: how its workers run, and when."""

    settings: ModelSettings
    policy: ModelPolicy = field(default_factory=ModelPolicy)
    fault: str = ""  # why it cannot be loaded

    @classmethod
    def from_flags(cls, given: Given, policy: ModelPolicy) -> "ListedModel":
        return cls(build(ModelSettings, given), policy, build(Provenance, given).fault)

    @property
    def is_on_disk(self) -> bool:
        """Whether it is ready with no download and no conversion."""
        settings = self.settings
        if settings.hf_repo or settings.draft_hf_repo or settings.projector_url:
            return False
        return not os.path.isdir(os.path.expanduser(settings.model))  # noqa: PTH111, PTH112

    @property
    def load_settings(self) -> tuple[ModelSettings, str]:
        """All that its workers depend on."""
        return replace(self.settings, aliases=()), self.fault

    def runs_like(self, other: "ListedModel") -> bool:
        """Return whether the workers of one would do for the other."""
        return self.load_settings == other.load_settings

    async def fetch_files(self) -> probes.FetchedFiles:
        """Find and open its files, or raise LaunchError."""
        if self.fault:
            raise LaunchError(self.fault)
        return await probes.fetch_files(self.settings)
