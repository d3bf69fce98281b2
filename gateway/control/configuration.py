"""All that the command line and its files say, read at the start and again at each reload."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gateway.chat.errors import ChatError
from gateway.chat.template import Template
from gateway.config.command import Command, read_command
from gateway.config.config_file import tables_of
from gateway.config.flags import Given, SettingsError, build, values_for
from gateway.config.listing import is_router, listed_models
from gateway.config.logs import LogSettings
from gateway.config.policy import HostPolicy, ModelPolicy
from gateway.config.router import ListedBy, Provenance, Residency, RouterSettings
from gateway.config.settings import Presentation, ServerSettings
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.tiers import disk_sizes
from gateway.control.loads import Loads, separate_loads, shared_loads
from gateway.generation.catalog import ModelConfig
from gateway.http.caller import Caller
from gateway.http.keys import BadKey, read_keys
from protocol.launch.model import ModelSettings
from protocol.options import declared
from protocol.params import Params
from worker.models.modalities import declared_modalities
from worker.probe.sizes import declared_context

log = logging.getLogger("slotpool")

OWNERS = (ServerSettings, RouterSettings, Residency, Presentation, Params)
_READ_ONCE = (
    *("hosts", "port", "reuse_port", "api_prefix", "ssl_cert_file", "ssl_key_file"),
    *("client_timeout", "listen_workers", "key_file", "allowed_keys"),
)


@dataclass(frozen=True)
class Configuration:
    settings: ServerSettings
    logs: LogSettings
    router: RouterSettings | None
    models: list[ListedModel]
    offers: dict[str, ModelConfig]  # by name
    fallback: ModelConfig  # for the models that other hosts bring
    keys: list[Caller]
    hub_token: str = field(repr=False)
    passed_over: list[str] = field(compare=False)  # files and presets, each with its reason

    @classmethod
    def read(cls, arguments: Sequence[str]) -> "Configuration":
        return cls.of(read_command(arguments, *OWNERS))

    @classmethod
    def of(cls, command: Command) -> "Configuration":
        """Raises SettingsError."""
        settings, router = build(ServerSettings, command.shared), router_of(command)
        givens, passed_over = listed_models(command) if router else (command.models, [])
        choose_policy = ModelPolicy.on_demand if router else ModelPolicy.resident
        models = [ListedModel.of(each, choose_policy(build(Residency, each))) for each in givens]
        if not router and any(build(Residency, given).at_start is False for given in givens):
            raise SettingsError("load-on-startup is false, and that needs models-max")
        offers = {m.settings.name: _offer(g, m) for g, m in zip(givens, models, strict=True)}
        shared = build(ModelSettings, command.shared)
        patterns = tuple(alias for alias in shared.aliases if "*" in alias and not models)
        fallback = replace(_offer(command.shared, None), aliases=patterns)
        logs, keys = build(LogSettings, command.shared), _named_keys(command, models)
        return cls(
            settings, logs, router, models, offers, fallback, keys, shared.hf_token, passed_over
        )

    @property
    def host_policy(self) -> HostPolicy:
        return HostPolicy.from_router(self.router) if self.router else HostPolicy()

    def loads(self, loaded: Collection[str] = ()) -> Loads:
        """Return what the launcher is to load. `loaded` has the names that loads have so far."""
        return shared_loads(self.models, loaded) if self.router else separate_loads(self.models)

    def log_passed_over(self, earlier: Collection[str] = ()) -> None:
        for line in self.passed_over:
            if line not in earlier:
                log.info("%s", line)

    def needing_restart(self, edited: "Configuration") -> list[str]:
        """The flags whose new values cannot apply to a running server."""
        flags = [
            *_differing(ServerSettings, self.settings, edited.settings, _READ_ONCE),
            *_differing(LogSettings, self.logs, edited.logs),
        ]
        old, new = ([model.settings for model in each.models] for each in (self, edited))
        if old and not {each.cache_ram for each in new} <= {each.cache_ram for each in old}:
            flags.append("--cache-ram")
        before, after = disk_sizes(old), disk_sizes(new)
        if any(before.get(folder, size) != size for folder, size in after.items()):
            flags.append("--cache-disk")
        return flags

    def taking(self, edited: "Configuration") -> "Configuration":
        """The edited one, as far as it can apply. Raises SettingsError."""
        if bool(self.router) != bool(edited.router):
            raise SettingsError("adding or removing --models-max needs a restart")
        if self.models and not (edited.models or self.router):
            raise SettingsError("no model is left")
        if edited.models and not (self.models or self.router):
            raise SettingsError("a gateway's first model of its own needs a restart")
        kept = {name: getattr(self.settings, name) for name in _READ_ONCE}
        return replace(edited, settings=replace(edited.settings, **kept), logs=self.logs)


def router_of(command: Command) -> RouterSettings | None:
    takes_workers = bool(build(ServerSettings, command.shared).listen_workers)
    routes = is_router(command, takes_workers=takes_workers)
    return build(RouterSettings, command.shared) if routes else None


def _differing(owner: type, old: object, new: object, names: Sequence[str] = ()) -> Iterator[str]:
    for each in declared(owner):
        counts = each.name in names or not names
        if counts and getattr(old, each.name) != getattr(new, each.name):
            yield next(flag for flag in each.option.spellings if flag.startswith("--"))


def _named_keys(command: Command, models: Sequence[ListedModel]) -> list[Caller]:
    if not (file := command.config):
        return []
    served = [model.settings for model in models]
    names = dict.fromkeys(name for model in served for name in (model.name, *model.aliases))
    try:
        return read_keys(tables_of(file, "keys"), build(ServerSettings, command.shared), names)
    except BadKey as error:
        raise file.error(str(error), "keys", *error.path) from None


def _offer(given: Given, model: ListedModel | None) -> ModelConfig:
    presentation = build(Presentation, given)
    try:
        if presentation.template:
            Template(presentation.template)
    except ChatError as error:
        raise SettingsError(f"--chat-template: {error}") from None
    offer = ModelConfig(presentation, values_for(Params, given))
    if not model:
        return offer
    found = build(Provenance, given)
    return replace(
        offer,
        aliases=model.settings.aliases,
        purpose=model.settings.purpose,
        pinned=build(Residency, given).pinned,
        source=found.source,
        hidden=found.hidden,
        is_removable=found.is_removable and found.source is ListedBy.CACHE,
        n_ctx=declared_context(model.settings),
        sidecars=found.sidecars,
        modalities=declared_modalities(model.settings),
    )
