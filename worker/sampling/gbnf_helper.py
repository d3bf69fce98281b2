"""gbnf_helper.py SOCKET MODEL: the far end of gbnf.py. Both arguments are file descriptors."""

import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

import numpy as np

from worker.engine.constraints import Gbnf
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights
from worker.sampling.gbnf import ACCEPT, TOKEN_SECONDS

_COMPILE_SECONDS = 10.0  # the tokenizer has tried it within a stricter limit


def _serve(connection: Connection, vocabulary: Vocabulary) -> None:
    """The timer counts CPU time, and its signal ends the process."""
    signal.setitimer(signal.ITIMER_PROF, _COMPILE_SECONDS)
    try:
        grammar = Gbnf(connection.recv(), vocabulary)
    except ValueError as error:
        connection.send(str(error))
        return
    connection.send("")
    while True:
        action, token = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, TOKEN_SECONDS)
        if action == ACCEPT:
            grammar.accept(token)
        else:
            allowed = grammar.objection(token)
            connection.send_bytes(b"" if allowed is None else np.packbits(allowed).tobytes())


def main() -> None:
    control, model = socket.socket(fileno=int(sys.argv[1])), f"/dev/fd/{sys.argv[2]}"
    with Connection(os.dup(control.fileno())) as connection:
        # The first part of a split model has the vocabulary, and by this name no others are found.
        overrides = (*connection.recv(), ("split.count", 0))
        vocabulary = Vocabulary(Weights(model, [model], overrides))
        connection.send(None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that they leave no zombies
    while files := socket.recv_fds(control, 1, 1)[1]:  # until the worker is gone
        if os.fork() == 0:
            try:
                control.close()
                _serve(Connection(files[0]), vocabulary)
            finally:
                os._exit(0)
        os.close(files[0])


if __name__ == "__main__":
    main()
