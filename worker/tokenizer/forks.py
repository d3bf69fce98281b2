"""Run tasks in forked copies of this process, where they can safely be slow, crash or be killed."""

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
class ForkLimit:
    """How much CPU time a fork gets, and the errors that its task can fail with."""

    cpu_seconds: float
    timeout_error: str
    crash_error: str


@dataclass(frozen=True, slots=True)
class _Fork:
    task: VocabularyTask
    limit: ForkLimit
    process: BaseProcess
    pipe: Connection


class Forks:
    """The running forks, each with one task."""

    def __init__(self) -> None:
        self._running = selectors.EpollSelector()
        self.wakeup_fd = self._running.fileno()  # readable once a fork has finished

    def start(self, task: VocabularyTask, work: Callable[[], Result], limit: ForkLimit) -> None:
        reading, writing = _FORKING.Pipe(duplex=False)
        process = _FORKING.Process(target=_run_in_fork, args=(work, limit, writing), daemon=True)
        with writing:
            process.start()
        fork = _Fork(task, limit, process, reading)
        self._running.register(reading, selectors.EVENT_READ, fork)

    def cancel(self, cancel: Cancel) -> None:
        for key in list(self._running.get_map().values()):
            if cancel.ends(key.data.task.id):
                self._reap(key.data)

    def take_finished(self) -> Iterator[tuple[VocabularyTask, Result]]:
        """Yield the task and result of each fork that has ended. One that died gives a Failure."""
        for key, _ in self._running.select(0):
            fork: _Fork = key.data
            try:
                result = fork.pipe.recv()
            except (EOFError, OSError):
                fork.process.join()
                timed_out = fork.process.exitcode == -signal.SIGPROF
                problem = fork.limit.timeout_error if timed_out else fork.limit.crash_error
                result = Failure(fork.task.id, problem, bad_input=True)
            self._reap(fork)
            yield fork.task, result

    def _reap(self, fork: _Fork) -> None:
        self._running.unregister(fork.pipe)
        fork.process.kill()
        fork.process.join()
        fork.process.close()
        fork.pipe.close()


def _run_in_fork(work: Callable[[], Result], limit: ForkLimit, pipe: Connection) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # die with the parent
    signal.setitimer(signal.ITIMER_PROF, limit.cpu_seconds)
    pipe.send(work())
