"""Everything that a command was told: the environment, then a config file, then its flags."""

import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

from gateway.config.config_file import read_config
from gateway.config.flags import Flags, Given, SettingsError, build
from gateway.config.logs import LogSettings
from gateway.config.router import RouterSettings
from gateway.config.toml_file import TomlFile
from protocol.launch.model import ModelSettings

log = logging.getLogger("slotpool")


@dataclass(frozen=True)
class Command:
    shared: Given
    models: list[Given]  # each on top of the shared values
    config: TomlFile | None
    typed: Given  # on the command line
    flags: Flags = field(compare=False)
    shared_only: tuple[type, ...]  # whose fields no single model may set

    @property
    def ignored(self) -> list[str]:
        return self.flags.ignored

    def log_ignored(self) -> None:
        if self.ignored:
            log.info(
                "accepted, and changing nothing here: %s", " ".join(dict.fromkeys(self.ignored))
            )


def read_command(
    arguments: Sequence[str],
    own: type,
    *per_model: type,
    environment: Mapping[str, str] = os.environ,
) -> Command:
    """`own` declares the command's flags, --config among them. The others may differ by model."""
    flags = Flags(ModelSettings, own, LogSettings, *per_model)
    typed = flags.from_arguments(arguments)
    inherited = flags.from_environment(environment)
    if names_a_model(typed):  # -m must not be read as a file of a repository in the environment
        inherited = {key: value for key, value in inherited.items() if key not in SOURCES}
    path = typed.get((own, "config"))
    file = TomlFile.read(path) if path else None
    shared_only = own, LogSettings, RouterSettings
    top, tables = read_config(file, flags, shared_only) if file else ({}, [])
    if tables or names_a_model(top):
        inherited = {key: value for key, value in inherited.items() if key not in SOURCES}
    shared = inherited | top | typed
    rest = file, typed, flags, shared_only
    if not (file and tables):
        return Command(shared, [shared] if names_a_model(shared) else [], *rest)
    if names_a_model(shared):
        raise SettingsError(f"with --config, name each model in a [[models]] table of {path}")
    models, taken = [shared | table for table in tables], set[str]()
    for index, model in enumerate(models):
        if not names_a_model(model):
            raise file.error(f"models[{index}] needs the key model or hf-repo", "models", index)
        settings = build(ModelSettings, model)
        if twice := taken & (names := {settings.name, *settings.aliases}):
            problem = f"alias: two models are called {min(twice)!r}; give each its own"
            raise file.error(problem, "models", index, "alias")
        taken |= names
    return Command(shared, models, *rest)


def answer_help(arguments: Sequence[str], usage: str, *owners: type) -> None:
    """For --help and --version: print, and exit."""
    if {"-h", "--help", "--usage"} & set(arguments):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # it is often piped into head
        print(f"{usage.rstrip()}\n{Flags(ModelSettings, *owners, LogSettings).help()}")
        sys.exit(0)
    if "--version" in arguments:
        print(f"slotpool {version('slotpool')}, llama-cpp-python {version('llama-cpp-python')}")
        sys.exit(0)


SOURCES = [(ModelSettings, name) for name in ("model", "hf_repo", "hf_file")]


def names_a_model(given: Given) -> bool:
    return any(given.get(key) for key in SOURCES[:2])
