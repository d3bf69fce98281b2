"""The gateway's side of the tokenizer process. A task waits out a restart, and is sent again.

Tasks wait here, in lanes, so that the process has only a few and a short one is never far back.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

from gateway.http.lanes import FairLimiter
from gateway.pool.errors import BadTask, PoolError, Unavailable
from gateway.pool.members import Peer
from protocol.messages import TaskList
from protocol.results import Detokenized, Failure, Inspected, Result, Tokenized
from protocol.tasks import (
    SHORT_WORK,
    Cancel,
    CheckGrammar,
    Detokenize,
    Inspect,
    Piece,
    SpecialTokenMode,
    Tokenize,
    VocabularyTask,
    work_in,
)

_MAX_CRASHES = 3
_HUGE_WORK = 2**19


@dataclass(slots=True)
class _Question:
    task: VocabularyTask
    answer: "asyncio.Future[Result | PoolError]"
    short: bool
    abandoned: bool = False
    waited: float = 0.0  # seconds with no tokenizer
    n_crashes: int = 0


class Tokenizer:
    def __init__(self, ids: Iterator[int]) -> None:
        self._ids = ids
        self.peers: list[Peer] = []  # one for each host; the first is asked
        self.has_served = self._being_replaced = False
        self._open: dict[int, _Question] = {}  # oldest first
        self._checked = deque[tuple[str, bytes, bytes]](maxlen=256)  # agents repeat their tools
        self._short, self._long, self._huge, self._grammars = (
            FairLimiter(16),
            FairLimiter(4),
            FairLimiter(2),
            FairLimiter(4),
        )
        self._media = FairLimiter(4)

    @property
    def ready(self) -> bool:
        """A reload's replacement has already loaded, so readiness does not blink."""
        return bool(self.peers) or self._being_replaced

    async def tokenize(
        self,
        prompts: Sequence[Sequence[Piece]],
        *,
        add_special: bool = False,
        spelling: SpecialTokenMode = SpecialTokenMode.PARSED,
        caller: str = "",
    ) -> list[bytes]:
        if not any(isinstance(piece, str) for prompt in prompts for piece in prompt):
            return [
                b"".join(piece for piece in prompt if isinstance(piece, bytes))
                for prompt in prompts
            ]
        task = Tokenize(
            prompts=tuple(map(tuple, prompts)), add_special=add_special, spelling=spelling
        )
        result = await self._ask(task, caller)
        assert isinstance(result, Tokenized)
        return list(result.prompts)

    async def detokenize(
        self, sequences: Sequence[bytes], *, as_pieces: bool = False, caller: str = ""
    ) -> list[bytes]:
        result = await self._ask(
            Detokenize(sequences=tuple(sequences), as_pieces=as_pieces), caller
        )
        assert isinstance(result, Detokenized)
        return list(result.texts)

    async def check_grammar(self, grammar: str, guide: str, caller: str = "") -> None:
        name = (caller, sha256(grammar.encode()).digest(), sha256(guide.encode()).digest())
        if name not in self._checked:
            await self._ask(CheckGrammar(grammar=grammar, guide=guide), caller)
            self._checked.append(name)

    async def check_value(self, schema: str, value: str, caller: str) -> None:
        """Raises BadTask if the one JSON text does not match the other."""
        await self._ask(CheckGrammar(schema=schema, value=value), caller)

    async def inspect(self, data: bytes, caller: str = "") -> Inspected:
        result = await self._ask(Inspect(data=data), caller)
        assert isinstance(result, Inspected)
        return result

    def join(self, peer: Peer) -> None:
        self.peers.append(peer)
        self._checked.clear()
        self.has_served, self._being_replaced = True, False
        if len(self.peers) == 1:
            self._resend()

    def lose(self, peer: Peer, *, expected: bool) -> None:
        was_asked = peer == self.peers[0]
        self.peers.remove(peer)
        self._being_replaced = expected
        if not was_asked:
            return
        # It answers short tasks in order, and those are sent again first. So it died of the oldest.
        for oldest in [] if expected else list(self._open.values())[:1]:
            oldest.n_crashes += 1
            if oldest.n_crashes == _MAX_CRASHES:
                self._settle(
                    oldest.task.id,
                    PoolError(f"this input ended the tokenizer {_MAX_CRASHES} times"),
                )
        self._resend()

    def receive(self, results: Sequence[Result]) -> None:
        for result in results:
            self._settle(
                result.id, BadTask(result.message) if isinstance(result, Failure) else result
            )

    def tick(self, elapsed: float, timeout: float) -> None:
        for question in [] if self.peers else list(self._open.values()):
            question.waited += elapsed
            if question.waited > timeout:
                self._settle(
                    question.task.id, Unavailable(f"no tokenizer was up for {timeout:g} s")
                )

    async def _ask(self, task: VocabularyTask, caller: str) -> Result:
        lane = self._lane_for(task)
        id = next(self._ids)
        try:
            outcome = await lane.run(
                caller, lambda: self._send(replace(task, id=id), short=lane is self._short)
            )
        except asyncio.CancelledError:
            self._abandon(id)
            raise
        if isinstance(outcome, PoolError):
            raise outcome
        return outcome

    def _lane_for(self, task: VocabularyTask) -> FairLimiter:
        if isinstance(task, CheckGrammar):
            return self._grammars
        if isinstance(task, Inspect):
            return self._media
        work = work_in(task)
        return (
            self._short if work <= SHORT_WORK else self._long if work <= _HUGE_WORK else self._huge
        )

    def _send(self, task: VocabularyTask, *, short: bool) -> "asyncio.Future[Result | PoolError]":
        question = self._open[task.id] = _Question(task, asyncio.Future(), short)
        if self.peers:
            self.peers[0].send(TaskList((task,)))
        return question.answer

    def _abandon(self, id: int) -> None:
        """Cancel a task. It keeps its place in its lane until the tokenizer has answered."""
        if question := self._open.get(id):
            question.abandoned = True
            if self.peers and not question.short:
                self.peers[0].send(TaskList((Cancel(id),)))

    def _resend(self) -> None:
        for id in [id for id, question in self._open.items() if question.abandoned]:
            self._settle(id, Unavailable("its caller has left"))
        self._open = dict(sorted(self._open.items(), key=lambda entry: not entry[1].short))
        if self.peers and self._open:
            self.peers[0].send(TaskList(tuple(question.task for question in self._open.values())))

    def _settle(self, id: int, outcome: Result | PoolError) -> None:
        if question := self._open.pop(id, None):
            question.answer.set_result(outcome)
