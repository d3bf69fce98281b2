"""Users' GBNF grammars, each in a process of its own.

An ambiguous grammar can multiply llama.cpp's work with every character, within one call that
nothing interrupts. Only a process can be stopped there, and gives its memory back.

A worker starts one helper process when it first needs it, which loads the vocabulary and forks for
each grammar. Calls here block, so threads beside the slot loop make them.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

from protocol.launch.backends import NO_GPUS
from worker.engine.weights import MetadataOverrides

TOKEN_SECONDS = 1.0  # the CPU time that a grammar may take for one token
CHECK, ACCEPT = range(2)


class GbnfProcess:
    """A `GbnfChecker` that asks the forked process of one grammar."""

    def __init__(self, connection: Connection, text: str, n_vocab: int) -> None:
        self._connection = connection
        self._n_vocab = n_vocab
        with _reporting_death():
            connection.send(text)
            if error := connection.recv():
                raise ValueError(error)

    def mask_if_refused(self, token: int) -> NDArray[np.bool_] | None:
        with _reporting_death():
            self._connection.send((CHECK, token))
            bits = np.frombuffer(self._connection.recv_bytes(), np.uint8)
        return np.unpackbits(bits, count=self._n_vocab).view(np.bool_) if len(bits) else None

    def accept(self, token: int) -> None:
        with _reporting_death():
            self._connection.send((ACCEPT, token))


class GbnfHelper:
    """The worker's handle on the helper process, which it starts again if that has died."""

    def __init__(self, path: str, overrides: MetadataOverrides, n_vocab: int) -> None:
        self._model_fd = os.open(path, os.O_RDONLY)
        self._overrides = overrides
        self._n_vocab = n_vocab
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def gbnf_checker(self, text: str) -> GbnfProcess:
        """Fork a process for this grammar. Raise ValueError if the grammar is not valid."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if not self._process or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return GbnfProcess(Connection(ours.detach()), text, self._n_vocab)

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        files = theirs.fileno(), self._model_fd
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "worker.sampling.gbnf_helper", *map(str, files)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=files,
                env=os.environ | NO_GPUS,
            )
        with Connection(os.dup(self._control.fileno())) as connection:
            try:
                connection.send(self._overrides)
                connection.recv()
            except (EOFError, OSError):
                self._process.wait()
                raise ChildProcessError(
                    "the process that runs GBNF grammars did not start"
                ) from None


@contextmanager
def _reporting_death() -> Iterator[None]:
    """Turn the death of a grammar's process into the error that the client sees."""
    try:
        yield
    except (EOFError, ConnectionError):
        raise ValueError(
            f"the grammar takes longer than the limit of {TOKEN_SECONDS:g} s a token, or crashes"
        ) from None
