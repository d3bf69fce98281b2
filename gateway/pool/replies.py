"""Recent replies, for the workers to draft from. A worker is sent them with its next task."""

from collections import deque
from itertools import islice

from gateway.pool.request import Job
from protocol.drafts import REPLY_CONTEXT, PastReply
from protocol.tasks import Completion
from protocol.tokens import TOKEN_BYTES, count

_MIN_REPLY_TOKENS = 4
_MAX_REPLY_TOKENS = 2**14
_MAX_REPLIES = 256
_MAX_TOKENS = 2**17


class ReplyLog:
    """The latest finished replies of one model, each with the end of its prompt."""

    def __init__(self) -> None:
        self._replies = deque[PastReply]()
        self._n_tokens = 0
        self.n_added = 0

    def add(self, job: Job) -> None:
        task = job.task
        if not isinstance(task, Completion) or count(job.generated) < _MIN_REPLY_TOKENS:
            return
        context = task.tokens[-REPLY_CONTEXT * TOKEN_BYTES :]
        tokens = context + job.generated[: _MAX_REPLY_TOKENS * TOKEN_BYTES]
        self._replies.append(PastReply(task.owner, task.salt, tokens))
        self._n_tokens += count(tokens)
        self.n_added += 1
        while len(self._replies) > _MAX_REPLIES or self._n_tokens > _MAX_TOKENS:
            self._n_tokens -= count(self._replies.popleft().tokens)

    def since(self, n_added: int) -> tuple[PastReply, ...]:
        """Return the replies that came after the first `n_added`, oldest first."""
        newest_first = tuple(islice(reversed(self._replies), self.n_added - n_added))
        return newest_first[::-1]

    def clear(self) -> None:
        self._replies.clear()
        self._n_tokens = 0
