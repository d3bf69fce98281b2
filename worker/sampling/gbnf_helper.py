"""The helper process of `gbnf.py`, which forks for each GBNF grammar.

Its two arguments are file descriptors: the socket to the worker, and the model.
"""

import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

import numpy as np

from worker.engine.grammars import Gbnf
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights
from worker.sampling.gbnf import ACCEPT, TOKEN_SECONDS

_COMPILE_SECONDS = 10.0  # the tokenizer has tried it within a stricter limit


def _serve_grammar(connection: Connection, vocabulary: Vocabulary) -> None:
    """Compile a grammar and answer for it. A timer's signal ends one that takes too much CPU."""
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
            allowed = grammar.mask_if_refused(token)
            connection.send_bytes(b"" if allowed is None else np.packbits(allowed).tobytes())


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    model = f"/dev/fd/{sys.argv[2]}"
    with Connection(os.dup(control.fileno())) as connection:
        # The first part of a split model has the vocabulary, and by this name no others are found.
        overrides = (*connection.recv(), ("split.count", 0))
        vocabulary = Vocabulary(Weights(model, [model], overrides))
        connection.send(None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the forks leave no zombies
    while files := socket.recv_fds(control, 1, 1)[1]:  # until the worker is gone
        if os.fork() == 0:
            try:
                control.close()
                _serve_grammar(Connection(files[0]), vocabulary)
            finally:
                os._exit(0)
        os.close(files[0])


if __name__ == "__main__":
    main()
