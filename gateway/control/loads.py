"""Which of a router's models share one load, as only their defaults for requests differ."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from gateway.config.router import Residency
from gateway.control.launcher.listed import ListedModel


class Loads(NamedTuple):
    models: list[ListedModel]  # one for each load, which goes by that model's name
    names: dict[str, str]  # of each listed model's load


def separate_loads(models: Sequence[ListedModel]) -> Loads:
    return Loads(list(models), {model.settings.name: model.settings.name for model in models})


def shared_loads(models: Sequence[ListedModel], loaded: Collection[str] = ()) -> Loads:
    """A load takes the name of its first model, unless it already has one of the `loaded` names."""
    groups: dict[object, list[ListedModel]] = {}
    for model in models:
        groups.setdefault(model.load_settings, []).append(model)

    loads = Loads([], {})
    for group in groups.values():
        first = next((model for model in group if model.settings.name in loaded), group[0])
        loads.models.append(replace(first, residency=_longest([m.residency for m in group])))
        loads.names.update((model.settings.name, first.settings.name) for model in group)
    return loads


def _longest(residencies: Sequence[Residency]) -> Residency:
    """Keep the load for as long as any of its models asks."""
    idle_seconds = [each.idle_seconds for each in residencies]
    return replace(
        residencies[0],
        idle_seconds=-1 if -1 in idle_seconds else max(idle_seconds),
        pinned=any(each.pinned for each in residencies),
        at_start=any(each.at_start for each in residencies),
    )
