"""The requests that wait for a model's slots, in the order of their callers' fair shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from gateway.pool.request import Job, Request
from gateway.pool.shares import Share
from gateway.pool.worker import Worker

_RANK = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's place in the queue, while its prompt is templated and tokenized."""

    share: Share
    refused: bool = False


class FairQueue:
    """Requests, ordered by their key's share, then by their user's, and then by age.

    The lines of batches wait apart. The queue's length and its iterator leave them out.
    """

    def __init__(self) -> None:
        self.shares = Share()
        self.batch_shares = Share(is_batch=True)
        # The live requests that will start on a worker once a batch's lines have left it.
        self.promised: dict[Request, Worker] = {}
        # Both are by user. The inner dictionaries are ordered sets.
        self._requests: dict[Share, dict[Request, None]] = {}
        self._tickets: dict[Share, dict[Ticket, None]] = {}

    def __len__(self) -> int:
        return self.shares.n_waiting

    @property
    def n_without_slot(self) -> int:
        """The live requests that wait, but for those to which batches' lines are giving way."""
        return len(self) - len(self.promised)

    def __iter__(self) -> Iterator[Request]:
        return self._in_order(self.shares)

    def batch_requests(self) -> Iterator[Request]:
        return self._in_order(self.batch_shares)

    def all_requests(self) -> list[Request]:
        return [*self, *self.batch_requests()]

    def _in_order(self, root: Share) -> Iterator[Request]:
        for key in sorted(root.waiting, key=_RANK):
            for user in sorted(key.waiting, key=_RANK):
                yield from self._requests[user]

    def append(self, request: Request) -> None:
        """Put a request behind its user's others, even if it is queued already."""
        requests = self._requests.setdefault(request.share, {})
        if request in requests:
            del requests[request]
        else:
            request.share.add_waiting(1)
        requests[request] = None

    def prepend(self, request: Request) -> None:
        """Put a request before its user's others."""
        self.append(request)
        self._requests[request.share] = {request: None} | self._requests[request.share]

    def pop_job(self, request: Request) -> Job:
        """Take a request's next job. The rest of the request goes behind its user's others."""
        job = request.waiting.popleft()
        self.promised.pop(request, None)
        request.times_passed = 0
        if request.waiting:
            self.append(request)
        else:
            self.discard(request)
        return job

    def discard(self, request: Request) -> None:
        self.promised.pop(request, None)
        requests = self._requests.get(request.share, {})
        if request in requests:
            del requests[request]
            request.share.add_waiting(-1)
            if not requests:
                del self._requests[request.share]

    def hold(self, ticket: Ticket) -> None:
        """Count a ticket against the queue's limit, until it is released."""
        self._tickets.setdefault(ticket.share, {})[ticket] = None
        for share in ticket.share.lineage:
            share.n_preparing += 1

    def release(self, ticket: Ticket) -> None:
        tickets = self._tickets.get(ticket.share, {})
        if ticket in tickets:
            del tickets[ticket]
            for share in ticket.share.lineage:
                share.n_preparing -= 1
            if not tickets:
                del self._tickets[ticket.share]

    def choose_to_refuse(self, newcomer: Request | Ticket) -> Request | Ticket | None:
        """Return the newest unstarted request of the caller that fills most of the queue.

        Return None if that is a key's only one, while another key fills more with started ones.
        """
        candidates = [newcomer, *(next(reversed(tickets)) for tickets in self._tickets.values())]
        for user, requests in self._requests.items():
            if user.is_batch:
                continue
            unstarted = (request for request in reversed(requests) if not request.has_started)
            if newest := next(unstarted, None):
                candidates.append(newest)
        refused = max(candidates, key=_queue_use)
        _, key, _ = refused.share.lineage
        another_fills_more = any(other.queue_use > key.queue_use for other in self.shares.waiting)
        if another_fills_more and key.n_waiting + key.n_preparing == 1:
            return None
        return refused


def _queue_use(candidate: Request | Ticket) -> tuple[tuple[int, float], tuple[int, float]]:
    user, key, _ = candidate.share.lineage
    return key.queue_use, user.queue_use
