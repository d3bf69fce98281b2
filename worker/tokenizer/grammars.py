"""Check that a client's grammar compiles."""

import os
import re

from protocol.tasks import CheckGrammar
from worker.engine.grammars import Gbnf, GrammarMatcher
from worker.engine.vocabulary import Vocabulary


def try_grammar(task: CheckGrammar, vocabulary: Vocabulary) -> None:
    """Compile the grammar and check one token, where some blow up. Raise ValueError if it is bad.

    Call it only in a fork: it can crash or never end, and it takes standard error over.
    """
    os.dup2(os.memfd_create("stderr"), 2)  # llama.cpp prints its reason there, and then the grammar
    try:
        if task.grammar:
            Gbnf(task.grammar, vocabulary).allows(0)
        if task.guide:
            GrammarMatcher.compiled(task.guide, vocabulary)
    except ValueError:
        printed = os.pread(2, 1024, 0).decode(errors="replace")
        if reason := re.match("parse: error parsing grammar: (.{,120})", printed):
            raise ValueError(f"the grammar is not valid GBNF: {reason[1]}") from None
        raise
