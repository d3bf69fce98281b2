"""The gateway's client of a model's tokenizer process.

Tasks wait here, in a limiter for each kind of work. So the process has only a few at a time, and
a short one is never far back. A task waits out a restart of the process, and is then sent again.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from hashlib import sha256

from gateway.http.fair_limiter import FairLimiter
from gateway.pool.errors import BadTask, PoolError, Unavailable
from gateway.pool.worker import Peer
from protocol.messages import TaskList
from protocol.results import Detokenized, Failure, MediaInspected, Result, Tokenized
from protocol.tasks import (
    SHORT_WORK,
    Cancel,
    CheckGrammar,
    Detokenize,
    InspectMedia,
    Piece,
    SpecialTokenMode,
    Tokenize,
    VocabularyTask,
    estimate_work,
)

_MAX_CRASHES = 3
_HUGE_WORK = 2**19


@dataclass(slots=True)
class _PendingTask:
    task: VocabularyTask
    answer: "asyncio.Future[Result | PoolError]"
    is_short: bool
    is_cancelled: bool = False
    seconds_waited: float = 0.0  # while no tokenizer was up
    n_crashes: int = 0


class Tokenizer:
    """Tokenizes, detokenizes, checks grammars and inspects media, by asking the process."""

    def __init__(self, task_ids: Iterator[int]) -> None:
        self.peers: list[Peer] = []  # one for each host; the first gets all tasks
        self.has_served = False
        self._task_ids = task_ids
        self._is_being_replaced = False
        self._pending: dict[int, _PendingTask] = {}  # by id, oldest first
        self._checked = deque[tuple[str, bytes, bytes]](maxlen=256)  # agents repeat their tools
        self._short = FairLimiter(16)
        self._long = FairLimiter(4)
        self._huge = FairLimiter(2)
        self._grammars = FairLimiter(4)
        self._media = FairLimiter(4)

    @property
    def ready(self) -> bool:
        """Whether a process is up. In a reload, the replacement has loaded and counts already."""
        return bool(self.peers) or self._is_being_replaced

    async def tokenize(
        self,
        prompts: Sequence[Sequence[Piece]],
        *,
        add_special: bool = False,
        special_tokens: SpecialTokenMode = SpecialTokenMode.PARSED,
        caller: str = "",
    ) -> list[bytes]:
        """Return each prompt's packed tokens. Prompts that hold only tokens are joined here."""
        if not any(isinstance(piece, str) for prompt in prompts for piece in prompt):
            return [
                b"".join(piece for piece in prompt if isinstance(piece, bytes))
                for prompt in prompts
            ]
        task = Tokenize(
            prompts=tuple(map(tuple, prompts)),
            add_special=add_special,
            special_tokens=special_tokens,
        )
        result = await self._run_task(task, caller)
        assert isinstance(result, Tokenized)
        return list(result.prompts)

    async def detokenize(
        self, sequences: Sequence[bytes], *, as_pieces: bool = False, caller: str = ""
    ) -> list[bytes]:
        task = Detokenize(sequences=tuple(sequences), as_pieces=as_pieces)
        result = await self._run_task(task, caller)
        assert isinstance(result, Detokenized)
        return list(result.texts)

    async def check_grammar(self, grammar: str, guide: str, caller: str = "") -> None:
        """Raise BadTask if a GBNF grammar or an llguidance guide does not compile."""
        key = (caller, sha256(grammar.encode()).digest(), sha256(guide.encode()).digest())
        if key not in self._checked:
            await self._run_task(CheckGrammar(grammar=grammar, guide=guide), caller)
            self._checked.append(key)

    async def check_value(self, schema: str, value: str, caller: str) -> None:
        """Raise BadTask if a JSON text does not match a JSON schema."""
        await self._run_task(CheckGrammar(schema=schema, value=value), caller)

    async def inspect(self, data: bytes, caller: str = "") -> MediaInspected:
        """Return the tokens and spans that an image or a sound takes in a prompt."""
        result = await self._run_task(InspectMedia(data=data), caller)
        assert isinstance(result, MediaInspected)
        return result

    def join(self, peer: Peer) -> None:
        """Start to use a process that has said hello."""
        self.peers.append(peer)
        self._checked.clear()
        self.has_served = True
        self._is_being_replaced = False
        if len(self.peers) == 1:
            self._resend_tasks()

    def lose(self, peer: Peer, *, expected: bool) -> None:
        """Stop using a process that is gone, and send its tasks to the next."""
        had_the_tasks = peer == self.peers[0]
        self.peers.remove(peer)
        self._is_being_replaced = expected
        if not had_the_tasks:
            return
        if self._pending and not expected:
            # It answers short tasks in order, and those are sent again first. So blame the oldest.
            oldest = next(iter(self._pending.values()))
            oldest.n_crashes += 1
            if oldest.n_crashes == _MAX_CRASHES:
                error = PoolError(f"this input ended the tokenizer {_MAX_CRASHES} times")
                self._finish_task(oldest.task.id, error)
        self._resend_tasks()

    def receive(self, results: Sequence[Result]) -> None:
        for result in results:
            outcome = BadTask(result.message) if isinstance(result, Failure) else result
            self._finish_task(result.id, outcome)

    def expire_tasks(self, elapsed: float, timeout: float) -> None:
        """Fail the tasks that have waited too long for a process to come up."""
        if self.peers:
            return
        for task_id, pending in list(self._pending.items()):
            pending.seconds_waited += elapsed
            if pending.seconds_waited > timeout:
                self._finish_task(task_id, Unavailable(f"no tokenizer was up for {timeout:g} s"))

    async def _run_task(self, task: VocabularyTask, caller: str) -> Result:
        limiter = self._limiter_for(task)
        task = replace(task, id=next(self._task_ids))
        is_short = limiter is self._short
        try:
            outcome = await limiter.run(caller, lambda: self._send_task(task, is_short=is_short))
        except asyncio.CancelledError:
            self._cancel_task(task.id)
            raise
        if isinstance(outcome, PoolError):
            raise copy(outcome)  # this frame holds the original, which would make a cycle
        return outcome

    def _limiter_for(self, task: VocabularyTask) -> FairLimiter:
        if isinstance(task, CheckGrammar):
            return self._grammars
        if isinstance(task, InspectMedia):
            return self._media
        work = estimate_work(task)
        if work <= SHORT_WORK:
            return self._short
        return self._long if work <= _HUGE_WORK else self._huge

    def _send_task(
        self, task: VocabularyTask, *, is_short: bool
    ) -> "asyncio.Future[Result | PoolError]":
        pending = _PendingTask(task, asyncio.Future(), is_short)
        self._pending[task.id] = pending
        if self.peers:
            self.peers[0].send(TaskList((task,)))
        return pending.answer

    def _cancel_task(self, task_id: int) -> None:
        """Cancel a task. It keeps its place in its limiter until the process has answered."""
        if pending := self._pending.get(task_id):
            pending.is_cancelled = True
            if self.peers and not pending.is_short:
                self.peers[0].send(TaskList((Cancel(task_id),)))

    def _resend_tasks(self) -> None:
        """Send the pending tasks to a new process, the short ones first."""
        for task_id, pending in list(self._pending.items()):
            if pending.is_cancelled:
                self._finish_task(task_id, Unavailable("its caller has left"))
        in_order = sorted(self._pending.values(), key=lambda pending: not pending.is_short)
        self._pending = {pending.task.id: pending for pending in in_order}
        if self.peers and in_order:
            self.peers[0].send(TaskList(tuple(pending.task for pending in in_order)))

    def _finish_task(self, task_id: int, outcome: Result | PoolError) -> None:
        if pending := self._pending.pop(task_id, None):
            pending.answer.set_result(outcome)
