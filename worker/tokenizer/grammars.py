"""Try a grammar. Only a fork may do so: it can crash or never end, and it takes standard error."""

import os
import re

from protocol.tasks import CheckGrammar
from worker.engine.constraints import Gbnf, GrammarMatcher
from worker.engine.vocabulary import Vocabulary


def try_grammar(task: CheckGrammar, vocabulary: Vocabulary) -> None:
    """Take a first step too, which is where some grammars explode."""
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
