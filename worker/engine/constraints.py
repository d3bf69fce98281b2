"""Grammars, as constraints on the next token.

Users' GBNF runs on llama.cpp's grammar sampler, because llguidance gives some GBNF another
meaning. Schemas and tool calls run on llguidance, whose mask is a thousand times cheaper.
"""

import re
import weakref

import llama_cpp
import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from protocol.guides import split_guide
from worker.engine import native
from worker.engine.candidates import Candidates
from worker.engine.interface import Ids
from worker.engine.vocabulary import Vocabulary

_FEW = 2048  # allowed tokens; their logits are quicker picked out than the others masked
# An optional property takes three items. Too many fail a reply midway, where no check sees them.
_LIMITS = LLParserLimits(max_items_in_row=2**14)
MAX_NESTING = 200  # llama.cpp's parser recurses on parentheses until its stack overflows
_NOT_STRUCTURE = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|#.*|[^()"\[#]+')
_DUMP = re.compile(r"\n(?:<state>| *\d+ \|)")  # after its reason, llguidance quotes its input
_MISFIT = (
    "the last assistant message is to be continued, but no JSON of the schema begins as it does;"
    " write the properties in the schema's order, and nothing before the JSON"
)


class Gbnf:
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        _check_nesting(text)
        with native.captured_errors() as errors:
            self._sampler = llama_cpp.llama_sampler_init_grammar(
                vocabulary.pointer, text.encode(), b"root"
            )
        if not self._sampler or "\0" in text:
            raise ValueError(str(native.explained("the grammar is not valid GBNF", errors))[:300])
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._sampler)
        self._n_vocab, self._candidates = vocabulary.size, Candidates(vocabulary.size)

    def allows(self, token: int) -> bool:
        self._candidates.set(np.zeros(1, np.float32), np.array([token]))
        self._candidates.apply(self._sampler)
        return bool(self._candidates.logits[0] == 0)

    def objection(self, token: int) -> NDArray[np.bool_] | None:
        """None if the token is allowed, and else which are."""
        if self.allows(token):
            return None
        self._candidates.set(np.zeros(self._n_vocab, np.float32))
        self._candidates.apply(self._sampler)
        return np.equal(self._candidates.logits, 0)

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._sampler, token)


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, n_vocab: int) -> None:
        self._matcher, self._n_vocab = matcher, n_vocab
        self._allowed: NDArray[np.bool_] | None = None  # as the next token, once it is known
        self._few: Ids | None = None

    @classmethod
    def compiled(cls, text: str, vocabulary: Vocabulary) -> "GrammarMatcher":
        """With its first mask, which is where some grammars explode."""
        begun, grammar = split_guide(text)
        matcher = LLMatcher(vocabulary.guidance, grammar, log_level=0, limits=_LIMITS)
        guide = cls(matcher, vocabulary.size)
        guide.check()
        if begun and not matcher.consume_tokens(vocabulary.guidance.greedy_tokenize(begun)):
            raise ValueError(_MISFIT)
        guide.allowed()
        guide.check()
        return guide

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._n_vocab)

    def allowed(self) -> NDArray[np.bool_]:
        """Ask early, while the device works. If the grammar has failed, none is."""
        if self._allowed is None:
            bits = np.zeros((self._n_vocab + 31) // 32 * 4, np.uint8)
            self._matcher.unsafe_compute_mask_ptr(bits.ctypes.data, bits.nbytes)
            if self._matcher.is_error():
                bits[:] = 0
            self._allowed = np.unpackbits(bits, count=self._n_vocab, bitorder="little").view(
                np.bool_
            )
            few = np.count_nonzero(self._allowed) <= _FEW
            self._few = np.flatnonzero(self._allowed) if few else None
        return self._allowed

    def few_allowed(self) -> Ids | None:
        self.allowed()
        return self._few

    def accept(self, token: int) -> None:
        self._allowed = None
        self._matcher.consume_token(token)
        self.check()

    def forced(self) -> list[int]:
        """The tokens that the grammar leaves no choice about."""
        return self._matcher.compute_ff_tokens()

    def check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(_DUMP.split(self._matcher.get_error())[0].split())
            raise ValueError(f"the schema cannot be enforced: {reason[:300]}")


def _check_nesting(text: str) -> None:
    depth = 0
    for bracket in _NOT_STRUCTURE.sub("", text):
        depth += 1 if bracket == "(" else -1
        if depth > MAX_NESTING:
            raise ValueError(f"the grammar nests deeper than the limit of {MAX_NESTING}")
