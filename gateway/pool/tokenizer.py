"""The gateway's side of the tokenizer process. A task waits out a restart, and is sent again."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gateway.pool.errors import BadTask, PoolError, Unavailable
from gateway.pool.members import Peer
from protocol.messages import Orders
from protocol.results import Detokenized, Failure, Result, Tokenized
from protocol.tasks import CheckGrammar, Detokenize, Piece, Spelling, Tokenize, VocabularyTask

_MAX_STRIKES = 3


@dataclass(slots=True)
class _Question:
    task: VocabularyTask
    answer: "asyncio.Future[Result]"
    waited: float = 0.0  # seconds with no tokenizer
    strikes: int = 0


class Tokenizer:
    def __init__(self, ids: Iterator[int]) -> None:
        self._ids = ids
        self.peers: list[Peer] = []  # one for each host; the first is asked
        self.has_served = self._being_replaced = False
        self._open: dict[int, _Question] = {}  # oldest first

    @property
    def ready(self) -> bool:
        """A reload's replacement has already loaded, so readiness does not blink."""
        return bool(self.peers) or self._being_replaced

    async def tokenize(
        self,
        prompts: Sequence[Sequence[Piece]],
        *,
        add_special: bool = False,
        spelling: Spelling = Spelling.PARSED,
    ) -> list[bytes]:
        if not any(isinstance(piece, str) for prompt in prompts for piece in prompt):
            return [
                b"".join(piece for piece in prompt if isinstance(piece, bytes))
                for prompt in prompts
            ]
        task = Tokenize(
            prompts=tuple(map(tuple, prompts)), add_special=add_special, spelling=spelling
        )
        result = await self._ask(task)
        assert isinstance(result, Tokenized)
        return list(result.prompts)

    async def detokenize(
        self, sequences: Sequence[bytes], *, as_pieces: bool = False
    ) -> list[bytes]:
        result = await self._ask(Detokenize(sequences=tuple(sequences), as_pieces=as_pieces))
        assert isinstance(result, Detokenized)
        return list(result.texts)

    async def check_grammar(self, grammar: str, guide: str) -> None:
        await self._ask(CheckGrammar(grammar=grammar, guide=guide))

    def join(self, peer: Peer) -> None:
        self.peers.append(peer)
        self.has_served, self._being_replaced = True, False
        if len(self.peers) == 1:
            self._resend()

    def lose(self, peer: Peer, *, expected: bool) -> None:
        was_asked = peer == self.peers[0]
        self.peers.remove(peer)
        self._being_replaced = expected
        if not was_asked:
            return
        # It answers in order, so the oldest open task is the one that it died of.
        for oldest in [] if expected else list(self._open.values())[:1]:
            oldest.strikes += 1
            if oldest.strikes == _MAX_STRIKES:
                self._settle(
                    oldest.task.id,
                    PoolError(f"this input ended the tokenizer {_MAX_STRIKES} times"),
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

    async def _ask(self, task: VocabularyTask) -> Result:
        task = replace(task, id=next(self._ids))
        question = self._open[task.id] = _Question(task, asyncio.get_running_loop().create_future())
        if self.peers:
            self.peers[0].send(Orders((task,)))
        return await question.answer

    def _resend(self) -> None:
        self._open = {
            id: question for id, question in self._open.items() if not question.answer.done()
        }
        if self.peers and self._open:
            self.peers[0].send(Orders(tuple(question.task for question in self._open.values())))

    def _settle(self, id: int, outcome: Result | PoolError) -> None:
        question = self._open.pop(id, None)
        if question is None or question.answer.done():
            return
        if isinstance(outcome, PoolError):
            question.answer.set_exception(outcome)
        else:
            question.answer.set_result(outcome)
