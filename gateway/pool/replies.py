"""Recent replies, for the workers to draft from. Each hears of them with its next task."""

from collections import deque
from itertools import islice

from gateway.pool.request import Job
from protocol.drafts import REPLY_CONTEXT, PastReply
from protocol.tasks import Completion
from protocol.tokens import TOKEN_BYTES, count

_SHORTEST, _LONGEST = 4, 2**14  # tokens of a reply
_MOST_REPLIES, _MOST_TOKENS = 256, 2**17


class ReplyLog:
    def __init__(self) -> None:
        self._replies = deque[PastReply]()
        self._n_tokens = 0
        self.n_added = 0

    def add(self, job: Job) -> None:
        task = job.task
        if not isinstance(task, Completion) or count(job.generated) < _SHORTEST:
            return
        context = task.tokens[-REPLY_CONTEXT * TOKEN_BYTES :]
        tokens = context + job.generated[: _LONGEST * TOKEN_BYTES]
        self._replies.append(PastReply(task.owner, task.salt, tokens))
        self._n_tokens += count(tokens)
        self.n_added += 1
        while len(self._replies) > _MOST_REPLIES or self._n_tokens > _MOST_TOKENS:
            self._n_tokens -= count(self._replies.popleft().tokens)

    def since(self, n_added: int) -> tuple[PastReply, ...]:
        return tuple(islice(reversed(self._replies), self.n_added - n_added))[::-1]

    def clear(self) -> None:
        self._replies.clear()
        self._n_tokens = 0
