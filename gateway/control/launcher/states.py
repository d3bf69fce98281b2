"""The states of a deployment, and the table of its transitions.

Each state but ACTIVE is a reason for which a model is unloaded, and the log gives its value.
For an eviction, the log names the other model instead. A model whose load fails stays ACTIVE.
`reconcile.py` decides on sleep and eviction, and `launcher.py` passes on orders and reloads.
"""

from enum import Enum, auto


class DeploymentState(Enum):
    """What the launcher is doing with a model. Each of its workers has a `ReplicaState` too."""

    ACTIVE = "it loads when it is wanted, and serves"
    EVICTING = "another model needs its room"
    SLEEPING = "it has been idle for --sleep-idle-seconds"
    UNLOADING = "a client has asked for that"
    OUTDATED = "a reload, or a change to its files, makes it load again"
    OUTDATED_ASLEEP = "it sleeps, and will be measured again before it loads"
    REMOVED = "it is not listed any more"


class Event(Enum):
    """Something that may change a deployment's state."""

    EVICT = auto()  # `reconcile` closes its queue, for a model that waits
    KEEP = auto()  # `reconcile` does not, or has called the eviction off
    SLEEP = auto()
    WAKE = auto()  # it is ordered to load, or a load begins or fails
    UNLOAD = auto()  # POST /models/unload
    OUTDATE = auto()  # its measurements do not hold any more
    REMOVE = auto()  # a reload does not list it
    RELIST = auto()  # a reload lists it
    STOPPED = auto()  # its processes have all ended


# An event that a state does not name leaves that state as it is.
_TRANSITIONS: dict[DeploymentState, dict[Event, DeploymentState]] = {
    DeploymentState.ACTIVE: {
        Event.EVICT: DeploymentState.EVICTING,
        Event.SLEEP: DeploymentState.SLEEPING,
        Event.UNLOAD: DeploymentState.UNLOADING,
        Event.OUTDATE: DeploymentState.OUTDATED,
        Event.REMOVE: DeploymentState.REMOVED,
    },
    DeploymentState.EVICTING: {
        Event.KEEP: DeploymentState.ACTIVE,
        Event.STOPPED: DeploymentState.ACTIVE,
        Event.SLEEP: DeploymentState.SLEEPING,
        Event.UNLOAD: DeploymentState.UNLOADING,
        Event.OUTDATE: DeploymentState.OUTDATED,
        Event.REMOVE: DeploymentState.REMOVED,
    },
    DeploymentState.SLEEPING: {
        Event.WAKE: DeploymentState.ACTIVE,
        Event.UNLOAD: DeploymentState.UNLOADING,
        Event.OUTDATE: DeploymentState.OUTDATED_ASLEEP,
        Event.REMOVE: DeploymentState.REMOVED,
    },
    DeploymentState.UNLOADING: {
        Event.STOPPED: DeploymentState.ACTIVE,
        Event.OUTDATE: DeploymentState.OUTDATED,
        Event.REMOVE: DeploymentState.REMOVED,
    },
    DeploymentState.OUTDATED: {
        Event.STOPPED: DeploymentState.ACTIVE,
        Event.REMOVE: DeploymentState.REMOVED,
    },
    DeploymentState.OUTDATED_ASLEEP: {
        Event.STOPPED: DeploymentState.SLEEPING,
        Event.WAKE: DeploymentState.OUTDATED,
        Event.UNLOAD: DeploymentState.OUTDATED,
        Event.REMOVE: DeploymentState.REMOVED,
    },
    DeploymentState.REMOVED: {
        Event.RELIST: DeploymentState.OUTDATED,
    },
}


def next_state(state: DeploymentState, event: Event) -> DeploymentState:
    return _TRANSITIONS[state].get(event, state)
