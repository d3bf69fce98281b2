"""Grammars, as constraints on the next token.

Users' GBNF runs on llama.cpp's grammar sampler, because llguidance gives some GBNF another
meaning. Schemas and tool calls run on llguidance, whose mask is a thousand times cheaper.
"""

import re
import time
import weakref
from collections.abc import Callable

import llama_cpp
import numpy as np
from llguidance import LLMatcher

from worker.engine import native
from worker.engine.candidates import Candidates, Logits
from worker.engine.native import Pointer
from worker.engine.vocabulary import Vocabulary

TOKEN_SECONDS = 1.0
MAX_NESTING = 200  # llama.cpp's parser recurses on parentheses until its stack overflows
_NOT_STRUCTURE = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|#.*|[^()"\[#]+')
_DUMP = re.compile(r"\n(?:<state>| *\d+ \|)")  # after its reason, llguidance quotes its input


class Gbnf:
    def __init__(self, text: str, vocabulary: Vocabulary, candidates: Candidates) -> None:
        _check_nesting(text)
        with native.captured_errors() as errors:
            self._sampler = llama_cpp.llama_sampler_init_grammar(
                vocabulary.pointer, text.encode(), b"root"
            )
        if not self._sampler or "\0" in text:
            raise ValueError(str(native.explained("the grammar is not valid GBNF", errors))[:300])
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._sampler)
        self._candidates = candidates

    def allows(self, token: int) -> bool:
        self._candidates.set(np.zeros(1, np.float32), np.array([token]))
        self._within_limit(self._candidates.apply)
        return bool(self._candidates.logits[0] == 0)

    def mask(self, logits: Logits) -> Logits:
        self._candidates.set(logits)
        self._within_limit(self._candidates.apply)
        return self._candidates.logits.copy()

    def accept(self, token: int) -> None:
        self._within_limit(lambda sampler: llama_cpp.llama_sampler_accept(sampler, token))

    def _within_limit(self, act: Callable[[Pointer], None]) -> None:
        """The work of an ambiguous grammar multiplies with each token, until the worker hangs."""
        started = time.thread_time()
        act(self._sampler)
        if time.thread_time() - started > TOKEN_SECONDS:
            raise ValueError(
                f"the grammar takes longer than the limit of {TOKEN_SECONDS:g} s a token"
            )


class Guide:
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._matcher = LLMatcher(vocabulary.guidance, text, log_level=0)
        self._bits = np.zeros((vocabulary.size + 31) // 32 * 4, np.uint8)
        self._check()

    def mask(self, logits: Logits) -> Logits:
        self._matcher.unsafe_compute_mask_ptr(self._bits.ctypes.data, self._bits.nbytes)
        self._check()
        allowed = np.unpackbits(self._bits, count=len(logits), bitorder="little").view(np.bool_)
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """The tokens that the grammar leaves no choice about."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(_DUMP.split(self._matcher.get_error())[0].split())
            raise ValueError(f"the schema cannot be enforced: {reason[:300]}")


def _check_nesting(text: str) -> None:
    depth = 0
    for bracket in _NOT_STRUCTURE.sub("", text):
        depth += 1 if bracket == "(" else -1
        if depth > MAX_NESTING:
            raise ValueError(f"the grammar nests deeper than the limit of {MAX_NESTING}")
