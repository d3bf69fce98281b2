"""Everything that a command was told: the environment, then a config file, then its flags."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

from gateway.config.config_file import read_config
from gateway.config.flags import Flags, Given, SettingsError, build
from gateway.config.logs import LogSettings
from gateway.config.router import RouterSettings
from gateway.config.toml_file import TomlFile
from protocol.launch.engine import engine_commit, select_engine
from protocol.launch.model import ModelSettings

log = logging.getLogger("slotpool")

_MODEL = (ModelSettings, "model")
_REPO = (ModelSettings, "hf_repo")
_SOURCES = (_MODEL, _REPO, (ModelSettings, "hf_file"))


@dataclass(frozen=True)
class Command:
    """The values that slotpool or slotpool-worker was given, for all models and for each."""

    shared: Given
    models: list[Given]  # each on top of the shared values
    config: TomlFile | None
    typed: Given  # on the command line
    flags: Flags = field(compare=False)
    shared_only: tuple[type, ...]  # whose fields no single model may set

    @property
    def ignored(self) -> list[str]:
        """The flags and variables that were accepted, and change nothing."""
        return self.flags.ignored

    def log_ignored(self) -> None:
        if self.ignored:
            names = " ".join(dict.fromkeys(self.ignored))
            log.info("accepted, and changing nothing here: %s", names)


def read_command(
    arguments: Sequence[str],
    command_settings: type,
    *per_model: type,
    environment: Mapping[str, str] = os.environ,
) -> Command:
    """Read the arguments, the environment and the config file. Raises SettingsError.

    `command_settings` declares the command's own flags, --config among them. The flags of the other
    classes may differ by model.
    """
    flags = Flags(ModelSettings, command_settings, LogSettings, *per_model)
    typed = flags.from_arguments(arguments)
    inherited = flags.from_environment(environment)
    path = typed.get((command_settings, "config"))
    file = TomlFile.read(path) if path else None
    shared_only = (command_settings, LogSettings, RouterSettings)
    top, tables = read_config(file, flags, shared_only) if file else ({}, [])
    if names_a_model(typed) or names_a_model(top) or tables:
        # -m must not be read as a file of a repository that the environment names.
        inherited = without_model(inherited)
    shared = inherited | top | typed

    if file and tables:
        if names_a_model(shared):
            raise SettingsError(f"with --config, name each model in a [[models]] table of {path}")
        models = [shared | table for table in tables]
        _check_tables(models, file)
    else:
        models = [shared] if names_a_model(shared) else []
    check_adapter_names(models)
    return Command(shared, models, file, typed, flags, shared_only)


def select_named_engine(arguments: Sequence[str]) -> None:
    """Apply --engine ahead of the other flags, as --version and --list-devices read no others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--engine", nargs="?", const="")
    folder = parser.parse_known_args(arguments)[0].engine
    if folder == "":  # as after --engine "$(slotpool-engine ...)", if that build has failed
        raise SettingsError("--engine names no folder")
    select_engine(folder or "")


def answer_help(arguments: Sequence[str], usage: str, *owners: type) -> None:
    """Print the help or the version and exit, if the arguments ask for either."""
    if {"-h", "--help", "--usage"} & set(arguments):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the help is often piped into head
        print(f"{usage.rstrip()}\n{Flags(ModelSettings, *owners, LogSettings).help()}")
        sys.exit(0)
    if "--version" in arguments:
        bindings = f"llama-cpp-python {version('llama-cpp-python')}"
        print(f"slotpool {version('slotpool')}, {bindings}, llama.cpp {engine_commit()}")
        sys.exit(0)


def names_a_model(given: Given) -> bool:
    """Return whether the values include -m or -hf."""
    return bool(given.get(_MODEL) or given.get(_REPO))


def without_model(given: Given) -> Given:
    """Return the values without -m, -hf and -hff."""
    return {key: value for key, value in given.items() if key not in _SOURCES}


def check_adapter_names(models: Iterable[Given]) -> None:
    """Refuse an adapter that has the name of a model, or of another adapter."""
    all_settings = [build(ModelSettings, given) for given in models]
    model_names = {name for each in all_settings for name in (each.name, *each.aliases)}
    bases: dict[str, str] = {}  # by the adapter's name
    for settings in all_settings:
        for adapter in settings.named_adapters:
            name = adapter.name
            if name in model_names:
                problem = f"a model and an adapter are both called {name!r}; rename one"
            elif name not in bases:
                bases[name] = settings.name
                continue
            elif bases[name] == settings.name:
                problem = f"two adapters are called {name!r}; give each its own name"
            else:
                problem = (
                    f"{bases[name]} and {settings.name} both have an adapter called {name!r};"
                    " give it to one model, in that model's table or preset"
                )
            raise SettingsError(f"--lora-modules: {problem}")


def _check_tables(models: Sequence[Given], file: TomlFile) -> None:
    """Refuse a [[models]] table that has no model, or that has a name of another."""
    taken: set[str] = set()
    for index, model in enumerate(models):
        if not names_a_model(model):
            raise file.error(f"models[{index}] needs the key model or hf-repo", "models", index)
        settings = build(ModelSettings, model)
        names = {settings.name, *settings.aliases}
        if repeated := taken & names:
            problem = f"alias: two models are called {min(repeated)!r}; give each its own"
            raise file.error(problem, "models", index, "alias")
        taken |= names
