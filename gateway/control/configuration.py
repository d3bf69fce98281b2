"""All that the command line and its files say, read at the start and again at each reload."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gateway.chat.errors import ChatError
from gateway.chat.template import Template
from gateway.config.command import Command, read_command
from gateway.config.config_file import tables_of
from gateway.config.flags import Given, SettingsError, build, values_for
from gateway.config.listing import Listing, is_router, list_models
from gateway.config.logs import LogSettings
from gateway.config.policy import HostPolicy, ModelPolicy
from gateway.config.router import ListedBy, Provenance, Residency, RouterSettings
from gateway.config.settings import ChatSettings, ServerSettings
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

FLAG_CLASSES = (ServerSettings, RouterSettings, Residency, ChatSettings, Params)
_READ_ONCE = (  # the fields of ServerSettings that only a restart changes
    "engine",
    "store",
    "hosts",
    "port",
    "reuse_port",
    "api_prefix",
    "ssl_cert_file",
    "ssl_key_file",
    "client_timeout",
    "listen_workers",
    "key_file",
    "allowed_keys",
)


@dataclass(frozen=True)
class Configuration:
    """The settings, models and keys of the slotpool command."""

    settings: ServerSettings
    logs: LogSettings
    router: RouterSettings | None
    models: list[ListedModel]  # as the launcher takes them
    model_configs: dict[str, ModelConfig]  # as requests see them, by name
    fallback: ModelConfig  # for the models that other hosts bring
    keys: list[Caller]
    hub_token: str = field(repr=False)
    passed_over: list[str] = field(compare=False)  # files and presets, each with its reason

    @classmethod
    def read(cls, arguments: Sequence[str]) -> "Configuration":
        """Read the arguments, and the files that they name. Raises SettingsError."""
        return cls.from_command(read_command(arguments, *FLAG_CLASSES))

    @classmethod
    def from_command(cls, command: Command) -> "Configuration":
        """List the command's models, and give each its policy. Raises SettingsError."""
        router = router_settings(command)
        listing = list_models(command) if router else Listing(command.models, [])
        models = [_listed_model(given, router) for given in listing.models]
        model_configs = {
            model.settings.name: _model_config(given, model.settings)
            for given, model in zip(listing.models, models, strict=True)
        }
        shared = build(ModelSettings, command.shared)
        patterns = () if models else tuple(alias for alias in shared.aliases if "*" in alias)
        return cls(
            settings=build(ServerSettings, command.shared),
            logs=build(LogSettings, command.shared),
            router=router,
            models=models,
            model_configs=model_configs,
            fallback=replace(_request_defaults(command.shared), aliases=patterns),
            keys=_named_keys(command, models),
            hub_token=shared.hf_token,
            passed_over=listing.passed_over,
        )

    @property
    def host_policy(self) -> HostPolicy:
        return HostPolicy.from_router(self.router) if self.router else HostPolicy()

    def loads(self, loaded: Collection[str] = ()) -> Loads:
        """Return what the launcher is to load. `loaded` has the names that loads have so far."""
        return shared_loads(self.models, loaded) if self.router else separate_loads(self.models)

    def log_passed_over(self, already_logged: Collection[str] = ()) -> None:
        for line in self.passed_over:
            if line not in already_logged:
                log.info("%s", line)

    def flags_needing_restart(self, edited: "Configuration") -> list[str]:
        """Return the flags whose edited values cannot apply to a running server."""
        flags = [
            *_changed_flags(ServerSettings, self.settings, edited.settings, only=_READ_ONCE),
            *_changed_flags(LogSettings, self.logs, edited.logs),
        ]
        old = [model.settings for model in self.models]
        new = [model.settings for model in edited.models]
        if old and not {each.cache_ram for each in new} <= {each.cache_ram for each in old}:
            flags.append("--cache-ram")
        old_sizes = disk_sizes(old)
        if any(old_sizes.get(folder, size) != size for folder, size in disk_sizes(new).items()):
            flags.append("--cache-disk")
        return flags

    def with_edits(self, edited: "Configuration") -> "Configuration":
        """Return the edited one, as far as a running server can take it. Raises SettingsError."""
        if bool(self.router) != bool(edited.router):
            raise SettingsError("adding or removing --models-max needs a restart")
        if not self.router and self.models and not edited.models:
            raise SettingsError("no model is left")
        if not self.router and edited.models and not self.models:
            raise SettingsError("a gateway's first model of its own needs a restart")
        kept = {name: getattr(self.settings, name) for name in _READ_ONCE}
        return replace(edited, settings=replace(edited.settings, **kept), logs=self.logs)

    def with_downloads_of(self, found: "Configuration") -> "Configuration":
        """Return this one with the downloaded models and sidecars that a new reading has found."""
        configs = {
            name: config
            for name, config in self.model_configs.items()
            if config.source != ListedBy.CACHE
        }
        models = [model for model in self.models if model.settings.name in configs]
        for model in found.models:
            name = model.settings.name
            config = found.model_configs[name]
            if name in configs:
                configs[name] = replace(configs[name], sidecars=config.sidecars)
            elif config.source == ListedBy.CACHE:
                configs[name] = config
                models.append(model)
        return replace(self, models=models, model_configs=configs)


def router_settings(command: Command) -> RouterSettings | None:
    """Return the router's settings, or None if the command is no router."""
    takes_workers = bool(build(ServerSettings, command.shared).listen_workers)
    if is_router(command, takes_workers=takes_workers):
        return build(RouterSettings, command.shared)
    return None


def _listed_model(given: Given, router: RouterSettings | None) -> ListedModel:
    residency = build(Residency, given)
    if router:
        return ListedModel.from_flags(given, ModelPolicy.on_demand(residency))
    if residency.at_start is False:
        raise SettingsError("load-on-startup is false, and that needs models-max")
    return ListedModel.from_flags(given, ModelPolicy.resident(residency))


def _changed_flags(
    owner: type, old: object, new: object, only: Sequence[str] | None = None
) -> Iterator[str]:
    """Yield the long flag of each field in which two settings differ."""
    for each in declared(owner):
        counts = only is None or each.name in only
        if counts and getattr(old, each.name) != getattr(new, each.name):
            yield next(flag for flag in each.option.spellings if flag.startswith("--"))


def _named_keys(command: Command, models: Sequence[ListedModel]) -> list[Caller]:
    """Return the callers of the config file's [[keys]] tables."""
    file = command.config
    if not file:
        return []
    served = [model.settings for model in models]
    names = dict.fromkeys(name for model in served for name in (model.name, *model.aliases))
    names |= dict.fromkeys(adapter.name for model in served for adapter in model.named_adapters)
    try:
        return read_keys(tables_of(file, "keys"), build(ServerSettings, command.shared), names)
    except BadKey as error:
        raise file.error(str(error), "keys", *error.path) from None


def _request_defaults(given: Given) -> ModelConfig:
    """Return a config with only the template and the defaults for requests."""
    chat_settings = build(ChatSettings, given)
    try:
        if chat_settings.template:
            Template(chat_settings.template)
    except ChatError as error:
        raise SettingsError(f"--chat-template: {error}") from None
    return ModelConfig(chat_settings, values_for(Params, given))


def _model_config(given: Given, settings: ModelSettings) -> ModelConfig:
    provenance = build(Provenance, given)
    return replace(
        _request_defaults(given),
        aliases=settings.aliases,
        named_adapters=settings.named_adapters,
        purpose=settings.purpose,
        pinned=build(Residency, given).pinned,
        source=provenance.source,
        hidden=provenance.hidden,
        is_removable=provenance.is_removable and provenance.source is ListedBy.CACHE,
        n_ctx=declared_context(settings),
        sidecars=provenance.sidecars,
        modalities=declared_modalities(settings),
    )
