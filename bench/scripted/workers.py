"""workers.py ENDPOINT N_WORKERS N_SLOTS PACE: workers and a tokenizer that need no model.

Each has a socket of its own and speaks the real protocol. A task gets its first token at once.
While every slot is taken, and so not while clients still connect, it gets one every PACE seconds.
"""

import math
import os
import selectors
import sys
import time
from dataclasses import replace
from zlib import crc32

import zmq

from protocol.codec import decode_to_worker, encode
from protocol.messages import (
    TOKENIZER,
    Feature,
    Hello,
    SetStreamInterval,
    State,
    Status,
    Step,
    TaskList,
)
from protocol.model import NO_TOKEN, ModelInfo, Pooling, Purpose, SpecialToken, VocabularyInfo
from protocol.params import Params
from protocol.results import Cancelled, Final, Partial, Progress, Result, StopType, Tokenized
from protocol.tasks import Cancel, Completion, Piece, Task, Tokenize
from protocol.tokens import count, pack

MODEL = "scripted"
_READABLE = int(zmq.POLLIN)
_N_CTX = 32_768
_TOKEN = pack([1000])
_VOCABULARY = VocabularyInfo(
    size=50_000,
    type=2,
    special=(
        SpecialToken(1, "<|im_start|>", True, False),
        SpecialToken(2, "<|im_end|>", True, True),
    ),
    bos=1,
    eos=2,
    sep=NO_TOKEN,
    bos_text="<|im_start|>",
    eos_text="<|im_end|>",
    add_bos=False,
    add_eos=False,
    add_sep=False,
    fill_in=None,
)


def statuses(n_workers: int, pid: int) -> list[Status]:
    """The tokenizer is last, so that the gateway is not ready before the workers are there."""
    return [
        Status(MODEL, id, "", "none", State.READY, pid) for id in (*range(n_workers), TOKENIZER)
    ]


def _info(n_slots: int) -> ModelInfo:
    return ModelInfo(
        path=MODEL,
        fingerprint=MODEL.ljust(16, "-"),
        purpose=Purpose.COMPLETION,
        pooling=Pooling.NONE,
        n_slots=n_slots,
        n_ctx=_N_CTX,
        n_ctx_total=_N_CTX * n_slots,
        n_ctx_train=_N_CTX,
        n_batch=2048,
        n_embd=0,
        n_params=0,
        n_bytes=0,
        vocabulary=_VOCABULARY,
        chat_template="",
        tool_template="",
        rerank_template="",
        second_segment_offset=0,
        adapters=(),
        defaults=Params(),
        speculates=False,
        saves_slots=False,
        build=MODEL,
    )


class ScriptedWorker:
    def __init__(self, endpoint: str, status: Status, info: ModelInfo) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.connect(endpoint)
        self._tokenizes = status.worker == TOKENIZER
        hello = Hello(status, info.fingerprint, None if self._tokenizes else info, tuple(Feature))
        self.socket.send(encode(hello))
        self._left: dict[int, float] = {}  # tokens, by task
        self._held = [0] * info.n_slots
        self._cached = [0] * info.n_slots
        self._evicted: list[int] = []  # tasks, since the last frame

    @property
    def full(self) -> bool:
        return self._tokenizes or len(self._left) == len(self._held)

    def obey(self) -> None:
        """Call after any send too: the descriptor signals edges, and sending may take one."""
        while int(self.socket.getsockopt(zmq.EVENTS)) & _READABLE:
            self._answer()

    def _answer(self) -> None:
        orders = decode_to_worker(self.socket.recv())
        if isinstance(orders, SetStreamInterval):
            return
        if not isinstance(orders, TaskList):
            sys.exit(f"the gateway answered {orders}")
        results = tuple(result for task in orders.tasks for result in self._admit(task))
        self.socket.send(encode(Step(results) if self._tokenizes else self._frame(results)))

    def step(self, seconds: float) -> None:
        if results := tuple(result for id in list(self._left) for result in self._advance(id)):
            frame = replace(self._frame(results), n_tokens=len(results), seconds=seconds)
            self.socket.send(encode(frame))
            self.obey()

    def _frame(self, results: tuple[Result, ...]) -> Step:
        """A task that ends stays cached until its slot takes another."""
        ended = [result.id for result in results if isinstance(result, Final | Cancelled)]
        stored = tuple((id, self._cached[self._held.index(id)]) for id in ended if id in self._held)
        evicted = tuple(self._evicted)
        self._evicted.clear()
        return Step(results, tuple(self._cached), stored=stored, evicted=evicted)

    def _admit(self, task: Task) -> list[Result]:
        match task:
            case Tokenize():
                prompts = (b"".join(map(_tokens_of, prompt)) for prompt in task.prompts)
                return [Tokenized(task.id, tuple(prompts))]
            case Completion():
                n_prompt, limit = count(task.tokens), task.params.n_predict
                self._left[task.id] = limit if limit > 0 else math.inf
                if previous := self._held[task.slot]:
                    self._evicted.append(previous)
                self._held[task.slot], self._cached[task.slot] = task.id, n_prompt
                return [Progress(task.id, 0, n_prompt, 0.0), *self._advance(task.id)]
            case Cancel():
                return [Cancelled(task.id)] if self._left.pop(task.id, None) else []
            case _:
                sys.exit(f"a scripted worker takes no {type(task).__name__} task")

    def _advance(self, id: int) -> list[Result]:
        results: list[Result] = [Partial(id, _TOKEN, " word")]
        self._left[id] -= 1
        if not self._left[id]:
            del self._left[id]
            results.append(Final(id, StopType.LIMIT, "", False, 0.0))
        return results


def _tokens_of(piece: Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    return pack([3 + crc32(word) % (_VOCABULARY.size - 3) for word in piece.encode().split()])


def main() -> None:
    endpoint, n_workers, n_slots = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    pace, info, gateway = float(sys.argv[4]), _info(n_slots), os.getppid()
    workers = [
        ScriptedWorker(endpoint, status, info) for status in statuses(n_workers, os.getpid())
    ]
    # ZeroMQ's own poller asks every socket each time, which would count as the gateway's delay.
    selector = selectors.DefaultSelector()
    for worker in workers:
        selector.register(worker.socket.fileno(), selectors.EVENT_READ, worker)
        worker.obey()
    due, turn = time.monotonic(), 0
    while os.getppid() == gateway:
        for key, _ in selector.select(due - time.monotonic()):
            key.data.obey()
        if time.monotonic() >= due:  # the workers' steps are spread evenly over the pace
            if all(worker.full for worker in workers):
                workers[turn].step(pace)
            due, turn = due + pace / n_workers, (turn + 1) % n_workers


if __name__ == "__main__":
    main()
