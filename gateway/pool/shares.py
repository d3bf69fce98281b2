"""What each key has been served, and within a key each user: a virtual token counter.

Counts matter only among those who wait. One who begins to wait is raised to the least count
among them, so that time spent idle earns nothing. With nobody waiting, all counts are forgotten.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

DEFICIT = 1024  # tokens by which one may run ahead, to stay near a cache or to keep a slot
_MOST_IDLE = 1024  # members whose lead is remembered


class Tenant(NamedTuple):
    """On whose behalf a request is made."""

    key: str = ""
    user: str = ""
    weight: float = 1.0
    priority: int = 0


@dataclass(eq=False, slots=True)
class Share:
    """The pool's has a member for each key, and a key's one for each user."""

    name: str = ""
    parent: "Share | None" = None
    weight: float = 1.0
    priority: int = 0
    served: float = 0.0  # tokens computed, over the weight
    promised: int = 0  # prompt tokens that have a slot, and are yet to be counted
    n_open: int = 0  # requests
    n_preparing: int = 0  # those of them that have no tasks yet
    n_waiting: int = 0  # and those with a task in the queue
    n_running: int = 0  # tasks
    members: dict[str, "Share"] = field(default_factory=dict)  # with requests open
    waiting: dict["Share", None] = field(default_factory=dict)  # members, longest first
    idle: dict[str, float] = field(default_factory=dict)  # what former members were served

    @property
    def line(self) -> Iterator["Share"]:
        """Itself, and those that it belongs to."""
        share: Share | None = self
        while share:
            yield share
            share = share.parent

    @property
    def turn(self) -> tuple[int, float, float]:
        """The least goes first."""
        served = self.served + self.promised / self.weight
        return -self.priority, served, self.n_running / self.weight

    @property
    def burden(self) -> tuple[int, float]:
        """On the queue. The greatest is refused first."""
        return -self.priority, (self.n_waiting + self.n_preparing) / self.weight

    def open(self, party: Tenant) -> "Share":
        """Call on the pool's, for each request. Returns the user's."""
        key = self._member(party.key)
        key.weight, key.priority = party.weight, party.priority
        user = key._member(party.user)
        for share in user.line:
            share.n_open += 1
        return user

    def close(self) -> None:
        for share in self.line:
            share.n_open -= 1
            if not share.n_open and (parent := share.parent):
                del parent.members[share.name]
                parent.idle[share.name] = share.served
                if len(parent.idle) > _MOST_IDLE:
                    del parent.idle[next(iter(parent.idle))]

    def charge(self, n_tokens: int) -> None:
        self.served += n_tokens
        if key := self.parent:
            key.served += n_tokens / key.weight

    def add_waiting(self, n: int) -> None:
        for share in self.line:
            share.n_waiting += n
            if (parent := share.parent) and not share.n_waiting:
                del parent.waiting[share]
            elif parent and share not in parent.waiting:
                parent._level(share)
                parent.waiting[share] = None

    def may_take_from(self, rival: "Share") -> bool:
        """Whether a slot of a fellow member is better given to this one, which waits."""
        if self.priority != rival.priority:
            return self.priority > rival.priority
        lead = (rival.served - self.served) * rival.weight
        still_more = (rival.n_running - 1) / rival.weight >= (self.n_running + 1) / self.weight
        return lead > DEFICIT or (lead >= 0 and still_more)

    def is_close_behind(self, first: "Share") -> bool:
        """Of two users: whether this one may go before the one whose turn it is."""
        own, other = parted(self, first)
        return own.priority == other.priority and (own.served - other.served) * own.weight < DEFICIT

    def _member(self, name: str) -> "Share":
        if name not in self.members:
            self.members[name] = Share(name, self, served=self.idle.pop(name, 0.0))
        return self.members[name]

    def _level(self, joining: "Share") -> None:
        equals = [each.served for each in self.waiting if each.priority == joining.priority]
        if equals:
            joining.served = max(joining.served, min(equals))
            return
        for member in self.members.values():
            member.served *= member.priority != joining.priority
        self.idle.clear()


def parted(one: Share, other: Share) -> tuple[Share, Share]:
    """Two users, as they are compared: by their keys, unless they have the same."""
    if one.parent and other.parent and one.parent is not other.parent:
        return one.parent, other.parent
    return one, other
