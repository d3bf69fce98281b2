"""The requests that wait for a model, in the order of their shares."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from gateway.pool.members import Worker
from gateway.pool.request import Request
from gateway.pool.shares import Share
from protocol.messages import State

_TURN, _BURDEN = attrgetter("turn"), attrgetter("burden")


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's place, while it is templated and tokenized."""

    share: Share
    refused: bool = False


class FairQueue:
    def __init__(self) -> None:
        self.shares = Share()
        self._requests: dict[Share, dict[Request, None]] = {}  # by user
        self._tickets: dict[Share, dict[Ticket, None]] = {}

    def __len__(self) -> int:
        return self.shares.n_waiting

    def __iter__(self) -> Iterator[Request]:
        for key in sorted(self.shares.waiting, key=_TURN):
            for user in sorted(key.waiting, key=_TURN):
                yield from self._requests[user]

    def append(self, request: Request) -> None:
        """It goes behind its user's others, even if it was among them."""
        own = self._requests.setdefault(request.share, {})
        if own.pop(request, True):
            request.share.add_waiting(1)
        own[request] = None

    def prepend(self, request: Request) -> None:
        self.append(request)
        self._requests[request.share] = {request: None} | self._requests[request.share]

    def discard(self, request: Request) -> None:
        if request in (own := self._requests.get(request.share, {})):
            del own[request]
            request.share.add_waiting(-1)
            if not own:
                del self._requests[request.share]

    def hold(self, ticket: Ticket) -> None:
        self._tickets.setdefault(ticket.share, {})[ticket] = None
        for share in ticket.share.line:
            share.n_preparing += 1

    def release(self, ticket: Ticket) -> None:
        if ticket in (own := self._tickets.get(ticket.share, {})):
            del own[ticket]
            for share in ticket.share.line:
                share.n_preparing -= 1
            if not own:
                del self._tickets[ticket.share]

    def overflows(self, newcomer: Request | Ticket, limit: int, workers: Iterable[Worker]) -> bool:
        """Requests that are being prepared count, beyond those that a free slot awaits."""
        n_preparing, room = self.shares.n_preparing, limit - len(self)
        if n_preparing <= room:
            return False
        if room < 0 and isinstance(newcomer, Request):
            return True
        ready = (worker for worker in workers if worker.state is State.READY)
        return n_preparing > max(room, 0) + sum(len(w.slots) - len(w.running) for w in ready)

    def to_refuse(self, newcomer: Request | Ticket) -> Request | Ticket | None:
        """The newest request of the heaviest caller, among those that have not begun.

        None if that is a key's only one, while a heavier key fills the queue with begun ones.
        """
        candidates = [newcomer, *(next(reversed(own)) for own in self._tickets.values())]
        for own in self._requests.values():
            fresh = (request for request in reversed(own) if not request.has_begun)
            candidates += filter(None, [next(fresh, None)])
        refused = max(candidates, key=lambda each: [*map(_BURDEN, each.share.line)][::-1])
        _, key, _ = refused.share.line
        lighter = any(other.burden > key.burden for other in self.shares.waiting)
        return None if lighter and key.n_waiting + key.n_preparing == 1 else refused
