"""Everything that a command was told: the environment, then a config file, then its flags."""

import logging
import os
import signal
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import NamedTuple

from worker.settings.config import read_config
from worker.settings.flags import Flags, Given, SettingsError, build
from worker.settings.logs import LogSettings
from worker.settings.model import ModelSettings

log = logging.getLogger("slotpool")


class Command(NamedTuple):
    shared: Given
    models: list[Given]  # each on top of the shared values
    ignored: list[str]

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
    if _names_a_model(typed):  # -m must not be read as a file of a repository in the environment
        inherited = {key: value for key, value in inherited.items() if key not in _SOURCES}
    if not (path := typed.get((own, "config"))):
        shared = inherited | typed
        return Command(shared, [shared] if _names_a_model(shared) else [], flags.ignored)
    top, tables = read_config(path, flags, (own, LogSettings))
    shared = {key: value for key, value in inherited.items() if key not in _SOURCES} | top | typed
    if _names_a_model(shared):
        raise SettingsError(f"with --config, name each model in a [[models]] table of {path}")
    for index, table in enumerate(tables):
        if not _names_a_model(table):
            raise SettingsError(f"{path}: models[{index}] needs the key model or hf-repo")
    models = [shared | table for table in tables]
    settings = [build(ModelSettings, model) for model in models]
    for name, n in Counter(
        name for each in settings for name in {each.name, *each.aliases}
    ).items():
        if n > 1:
            raise SettingsError(f"{path}: alias: two models are called {name!r}; give each its own")
    return Command(shared, models, flags.ignored)


def answer_help(arguments: Sequence[str], usage: str, *owners: type) -> None:
    """For --help and --version: print, and exit."""
    if {"-h", "--help", "--usage"} & set(arguments):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # it is often piped into head
        print(f"{usage.rstrip()}\n{Flags(ModelSettings, *owners, LogSettings).help()}")
        sys.exit(0)
    if "--version" in arguments:
        print(f"slotpool {version('slotpool')}, llama-cpp-python {version('llama-cpp-python')}")
        sys.exit(0)


_SOURCES = [(ModelSettings, name) for name in ("model", "hf_repo", "hf_file")]


def _names_a_model(given: Given) -> bool:
    return any(given.get(key) for key in _SOURCES[:2])
