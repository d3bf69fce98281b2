"""Try a grammar in a forked copy of this process, where it may crash or run out of time."""

import os
import re
import signal
from functools import lru_cache

from protocol.tasks import CheckGrammar
from worker.engine.constraints import Gbnf, Guide
from worker.engine.vocabulary import Vocabulary

COMPILE_SECONDS = 2.0


class GrammarChecker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._fault = lru_cache(maxsize=32)(
            self._find_fault
        )  # agents send the same tools each turn

    def check(self, task: CheckGrammar) -> None:
        if fault := self._fault(task.grammar, task.guide):
            raise ValueError(fault)

    def _find_fault(self, grammar: str, guide: str) -> str:
        if guide:
            _ = self._vocabulary.guidance  # built here, so that it outlives the fork
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.dup2(writing, 2)  # llama.cpp prints its reason there, and then the grammar
                signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
                self._compile(grammar, guide)
            except ValueError as error:
                os.write(writing, b"\0" + str(error).encode())
            finally:
                os._exit(0)
        os.close(writing)
        with os.fdopen(reading, "rb") as pipe:
            printed, _, fault = pipe.read().decode(errors="replace").rpartition("\0")
        if reason := re.match("parse: error parsing grammar: (.{,120})", printed):
            fault = f"the grammar is not valid GBNF: {reason[1]}"
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == -signal.SIGPROF:
            return f"the grammar takes longer to compile than the limit of {COMPILE_SECONDS:g} s"
        return "the grammar crashes its compiler" if status else fault

    def _compile(self, grammar: str, guide: str) -> None:
        """Take a first step too, which is where some grammars explode."""
        if grammar:
            Gbnf(grammar, self._vocabulary).allows(0)
        if guide:
            Guide.compiled(guide, self._vocabulary)
