"""workers.py ENDPOINT N_WORKERS N_SLOTS PACE: workers and a tokenizer that need no model.

Each has a socket of its own and speaks the real protocol. A task gets its first token at once, and
then one every PACE seconds. Those come only while every slot is taken, so none come while clients
are still connecting.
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
    """Return each process's status. The tokenizer is last, so the gateway is not ready too soon."""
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
    """A worker or tokenizer that answers every task with made-up tokens."""

    def __init__(self, endpoint: str, status: Status, info: ModelInfo) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.connect(endpoint)
        self._is_tokenizer = status.worker == TOKENIZER
        hello = Hello(
            status, info.fingerprint, None if self._is_tokenizer else info, tuple(Feature)
        )
        self.socket.send(encode(hello))
        self._tokens_left: dict[int, float] = {}  # by task id
        self._slot_tasks: list[int | None] = [None] * info.n_slots  # each slot's latest task
        self._cached = [0] * info.n_slots  # each slot's tokens
        self._evicted: list[int] = []  # tasks, since the last frame

    @property
    def full(self) -> bool:
        return self._is_tokenizer or len(self._tokens_left) == len(self._slot_tasks)

    def answer_all(self) -> None:
        """Answer every waiting message.

        Call this after each send too: the socket's descriptor is edge-triggered, and a send may
        consume the edge.
        """
        while int(self.socket.getsockopt(zmq.EVENTS)) & _READABLE:
            self._answer_one()

    def _answer_one(self) -> None:
        message = decode_to_worker(self.socket.recv())
        if isinstance(message, SetStreamInterval):
            return
        if not isinstance(message, TaskList):
            sys.exit(f"the gateway answered {message}")
        results = tuple(result for task in message.tasks for result in self._admit(task))
        self.socket.send(encode(Step(results) if self._is_tokenizer else self._frame(results)))

    def step(self, seconds: float) -> None:
        """Send one token for each running task."""
        results = tuple(result for id in list(self._tokens_left) for result in self._advance(id))
        if results:
            frame = replace(self._frame(results), n_tokens=len(results), seconds=seconds)
            self.socket.send(encode(frame))
            self.answer_all()

    def _frame(self, results: tuple[Result, ...]) -> Step:
        """Build a step's frame. A task that ends stays cached until its slot takes another."""
        ended = [result.id for result in results if isinstance(result, Final | Cancelled)]
        stored = tuple(
            (id, self._cached[self._slot_tasks.index(id)]) for id in ended if id in self._slot_tasks
        )
        evicted = tuple(self._evicted)
        self._evicted.clear()
        return Step(results, tuple(self._cached), stored=stored, evicted=evicted)

    def _admit(self, task: Task) -> list[Result]:
        match task:
            case Tokenize():
                prompts = (b"".join(map(_tokenize, prompt)) for prompt in task.prompts)
                return [Tokenized(task.id, tuple(prompts))]
            case Completion():
                n_prompt = count(task.tokens)
                limit = task.params.n_predict
                self._tokens_left[task.id] = limit if limit > 0 else math.inf
                previous = self._slot_tasks[task.slot]
                if previous is not None:
                    self._evicted.append(previous)
                self._slot_tasks[task.slot] = task.id
                self._cached[task.slot] = n_prompt
                return [Progress(task.id, 0, n_prompt, 0.0), *self._advance(task.id)]
            case Cancel():
                return [Cancelled(task.id)] if self._tokens_left.pop(task.id, None) else []
            case _:
                sys.exit(f"a scripted worker takes no {type(task).__name__} task")

    def _advance(self, id: int) -> list[Result]:
        results: list[Result] = [Partial(id, _TOKEN, " word")]
        self._tokens_left[id] -= 1
        if not self._tokens_left[id]:
            del self._tokens_left[id]
            results.append(Final(id, StopType.LIMIT, "", False, 0.0))
        return results


def _tokenize(piece: Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    return pack([3 + crc32(word) % (_VOCABULARY.size - 3) for word in piece.encode().split()])


def main() -> None:
    endpoint = sys.argv[1]
    n_workers = int(sys.argv[2])
    info = _info(n_slots=int(sys.argv[3]))
    pace = float(sys.argv[4])
    gateway_pid = os.getppid()
    workers = [
        ScriptedWorker(endpoint, status, info) for status in statuses(n_workers, os.getpid())
    ]
    # ZeroMQ's own poller asks every socket each time, which would count as the gateway's delay.
    selector = selectors.DefaultSelector()
    for worker in workers:
        selector.register(worker.socket.fileno(), selectors.EVENT_READ, worker)
        worker.answer_all()
    due = time.monotonic()
    turn = 0
    while os.getppid() == gateway_pid:
        for key, _ in selector.select(due - time.monotonic()):
            key.data.answer_all()
        if time.monotonic() >= due:  # the workers' steps are spread evenly over the pace
            if all(worker.full for worker in workers):
                workers[turn].step(pace)
            due += pace / n_workers
            turn = (turn + 1) % n_workers


if __name__ == "__main__":
    main()
