"""A model as the flags and files describe it, before any of its own files is opened."""

import os
from dataclasses import dataclass, field, replace

from gateway.config.flags import Given, build
from gateway.config.policy import ModelPolicy
from gateway.config.router import Provenance
from gateway.control.launcher import planning
from gateway.control.launcher.planning import Fetched
from protocol.launch.facts import LaunchError
from protocol.launch.model import ModelSettings


@dataclass(frozen=True, slots=True)
class ListedModel:
    settings: ModelSettings
    policy: ModelPolicy = field(default_factory=ModelPolicy)
    fault: str = ""  # why it cannot be loaded

    @classmethod
    def of(cls, given: Given, policy: ModelPolicy) -> "ListedModel":
        fault = build(Provenance, given).fault
        return cls(build(ModelSettings, given), policy, fault)

    @property
    def is_on_disk(self) -> bool:
        """Whether it is ready with no download and no conversion."""
        settings = self.settings
        remote = settings.hf_repo or settings.draft_hf_repo or settings.projector_url
        return not (remote or os.path.isdir(os.path.expanduser(settings.model)))  # noqa: PTH111, PTH112

    @property
    def load_settings(self) -> tuple[ModelSettings, str]:
        """All that its workers depend on."""
        return replace(self.settings, aliases=()), self.fault

    async def fetch(self) -> Fetched:
        if self.fault:
            raise LaunchError(self.fault)
        return await planning.fetch(self.settings)

    def runs_like(self, other: "ListedModel") -> bool:
        """Whether the one's workers would do for the other."""
        return self.load_settings == other.load_settings
