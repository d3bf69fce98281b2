"""Tasks that run in forked copies of this process, where they may be slow, crash or be ended."""

import ctypes
import multiprocessing
import selectors
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from protocol.results import Failure, Result
from protocol.tasks import Cancel, VocabularyTask

_FORKING = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, slots=True)
class Allowance:
    seconds: float  # of CPU time
    if_slow: str
    if_crashed: str


@dataclass(frozen=True, slots=True)
class _Fork:
    task: VocabularyTask
    allowance: Allowance
    process: BaseProcess
    pipe: Connection


class Forks:
    def __init__(self) -> None:
        self._running = selectors.EpollSelector()
        self.bell = self._running.fileno()  # readable once a fork has finished

    def start(self, task: VocabularyTask, work: Callable[[], Result], allowance: Allowance) -> None:
        reading, writing = _FORKING.Pipe(duplex=False)
        process = _FORKING.Process(target=_run, args=(work, allowance, writing), daemon=True)
        with writing:
            process.start()
        fork = _Fork(task, allowance, process, reading)
        self._running.register(reading, selectors.EVENT_READ, fork)

    def cancel(self, cancel: Cancel) -> None:
        for key in list(self._running.get_map().values()):
            if cancel.ends(key.data.task.id):
                self._end(key.data)

    def finished(self) -> Iterator[tuple[VocabularyTask, Result]]:
        for key, _ in self._running.select(0):
            fork: _Fork = key.data
            try:
                result = fork.pipe.recv()
            except (EOFError, OSError):
                fork.process.join()
                slow = fork.process.exitcode == -signal.SIGPROF
                problem = fork.allowance.if_slow if slow else fork.allowance.if_crashed
                result = Failure(fork.task.id, problem, bad_input=True)
            self._end(fork)
            yield fork.task, result

    def _end(self, fork: _Fork) -> None:
        self._running.unregister(fork.pipe)
        fork.process.kill()
        fork.process.join()
        fork.process.close()
        fork.pipe.close()


def _run(work: Callable[[], Result], allowance: Allowance, pipe: Connection) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.setitimer(signal.ITIMER_PROF, allowance.seconds)
    pipe.send(work())
