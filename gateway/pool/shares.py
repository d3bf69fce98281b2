"""Fair shares between keys, and between the users of a key, by a virtual token counter.

Each share counts the tokens that were computed for it, and the lowest count gets the next slot.
Counts matter only among those who wait. One who begins to wait is raised to the lowest count
among them, so that time spent idle earns nothing. With nobody waiting, all counts are forgotten.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.http.caller import Caller

MAX_LEAD = 1024  # tokens by which a share may run ahead, to stay near a cache or to keep a slot
_MAX_IDLE = 1024  # idle members whose counts are remembered


class Tenant(NamedTuple):
    """The key and the user on whose behalf a request is made."""

    key: str = ""
    user: str = ""
    weight: float = 1.0
    priority: int = 0
    is_batch: bool = False

    @classmethod
    def of(cls, caller: Caller, user: str) -> "Tenant":
        return cls(caller.name, user, caller.weight, caller.priority, caller.is_batch)


@dataclass(eq=False, slots=True)
class Share:
    """A node in a tree of three levels: the root for a model, its keys, and each key's users."""

    name: str = ""
    parent: "Share | None" = None
    weight: float = 1.0
    priority: int = 0
    is_batch: bool = False  # the lines of batches have a tree of their own
    served: float = 0.0  # tokens computed, divided by the weight
    n_pending: int = 0  # prompt tokens that have a slot, and are not yet counted in `served`
    n_open: int = 0  # requests
    n_preparing: int = 0  # open requests that have no tasks yet
    n_waiting: int = 0  # open requests with a job in the queue
    n_running: int = 0  # jobs
    members: dict[str, "Share"] = field(default_factory=dict)  # those with open requests
    waiting: dict["Share", None] = field(default_factory=dict)  # members, longest waiting first
    idle: dict[str, float] = field(default_factory=dict)  # `served`, of former members

    @property
    def lineage(self) -> Iterator["Share"]:
        """This share, its parent, and so on up to the root."""
        share: Share | None = self
        while share:
            yield share
            share = share.parent

    @property
    def rank(self) -> tuple[int, float, float]:
        """Its place among its siblings. The lowest gets the next slot."""
        served = self.served + self.n_pending / self.weight
        return -self.priority, served, self.n_running / self.weight

    @property
    def queue_use(self) -> tuple[int, float]:
        """How much of the queue it fills. A full queue refuses the highest first."""
        return -self.priority, (self.n_waiting + self.n_preparing) / self.weight

    def open(self, tenant: Tenant) -> "Share":
        """Count a new request, and return its user's share. Call this on the root."""
        key = self._get_member(tenant.key)
        key.weight = tenant.weight
        key.priority = tenant.priority
        user = key._get_member(tenant.user)
        for share in user.lineage:
            share.n_open += 1
        return user

    def close(self) -> None:
        """Count the end of a request. Call this on the share that `open` returned."""
        for share in self.lineage:
            share.n_open -= 1
            parent = share.parent
            if parent and not share.n_open:
                del parent.members[share.name]
                parent.idle[share.name] = share.served
                if len(parent.idle) > _MAX_IDLE:
                    del parent.idle[next(iter(parent.idle))]

    def charge(self, n_tokens: int) -> None:
        """Count computed tokens against this user and its key."""
        self.served += n_tokens
        if key := self.parent:
            key.served += n_tokens / key.weight

    def add_waiting(self, n_requests: int) -> None:
        """Count requests into the queue, or with a negative number out of it."""
        for share in self.lineage:
            share.n_waiting += n_requests
            parent = share.parent
            if parent and not share.n_waiting:
                del parent.waiting[share]
            elif parent and share not in parent.waiting:
                parent._level_counts(share)
                parent.waiting[share] = None

    def may_take_from(self, rival: "Share") -> bool:
        """Return whether this waiting share should get one of a sibling's slots."""
        if self.priority != rival.priority:
            return self.priority > rival.priority
        lead = (rival.served - self.served) * rival.weight
        keeps_as_many = (rival.n_running - 1) / rival.weight >= (self.n_running + 1) / self.weight
        return lead > MAX_LEAD or (lead >= 0 and keeps_as_many)

    def is_close_behind(self, first: "Share") -> bool:
        """Return whether this user may go before the user whose turn it is."""
        share, rival = as_siblings(self, first)
        lead = (share.served - rival.served) * share.weight
        return share.priority == rival.priority and lead < MAX_LEAD

    def _get_member(self, name: str) -> "Share":
        if name not in self.members:
            served = self.idle.pop(name, 0.0)
            self.members[name] = Share(name, self, is_batch=self.is_batch, served=served)
        return self.members[name]

    def _level_counts(self, joining: "Share") -> None:
        """Raise a member that begins to wait, or reset all counts if it is the only one."""
        counts = [each.served for each in self.waiting if each.priority == joining.priority]
        if counts:
            joining.served = max(joining.served, min(counts))
            return
        for member in self.members.values():
            if member.priority == joining.priority:
                member.served = 0.0
        self.idle.clear()


def as_siblings(one: Share, other: Share) -> tuple[Share, Share]:
    """Return the shares by which two users compete: their keys', unless they have one key."""
    if one.parent and other.parent and one.parent is not other.parent:
        return one.parent, other.parent
    return one, other
