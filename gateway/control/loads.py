"""Which of a router's models share one load, as only their defaults for requests differ."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from gateway.config.policy import ModelPolicy
from gateway.control.launcher.listed import ListedModel


class Loads(NamedTuple):
    """What the launcher loads. One load, which is one set of workers, may serve several models."""

    models: list[ListedModel]  # one for each load, which goes by that model's name
    names: dict[str, str]  # from each listed model's name to its load's


def separate_loads(models: Sequence[ListedModel]) -> Loads:
    """Give each model a load of its own."""
    return Loads(list(models), {model.settings.name: model.settings.name for model in models})


def shared_loads(models: Sequence[ListedModel], loaded: Collection[str] = ()) -> Loads:
    """Give one load to the models whose workers would be the same.

    A load takes the name of its first model, unless it already has one of the `loaded` names.
    """
    groups: dict[object, list[ListedModel]] = {}
    for model in models:
        groups.setdefault(model.load_settings, []).append(model)

    loads = Loads([], {})
    for group in groups.values():
        first = next((model for model in group if model.settings.name in loaded), group[0])
        loads.models.append(replace(first, policy=_merge_policies([m.policy for m in group])))
        loads.names.update((model.settings.name, first.settings.name) for model in group)
    return loads


def _merge_policies(policies: Sequence[ModelPolicy]) -> ModelPolicy:
    """Keep the load for as long as any of its models asks."""
    return replace(
        policies[0],
        load_at_start=any(each.load_at_start for each in policies),
        pinned=any(each.pinned for each in policies),
        idle_seconds=max(each.idle_seconds for each in policies),
    )
