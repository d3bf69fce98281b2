"""Grammars, as constraints on the next token.

Users' GBNF runs on llama.cpp's grammar sampler, because llguidance gives some GBNF another
meaning. Schemas and tool calls run on llguidance, whose mask is a thousand times cheaper.
"""

import re
import weakref

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from protocol.guides import split_guide
from worker.engine import native
from worker.engine.candidates import Candidates
from worker.engine.interface import Ids
from worker.engine.library import llama_cpp
from worker.engine.vocabulary import Vocabulary

_MAX_FEW_ALLOWED = 2048  # gathering up to so many logits is quicker than masking the others
# An optional property takes three items. Past the limit a reply fails midway, unseen by any check.
_LIMITS = LLParserLimits(max_items_in_row=2**14)
MAX_NESTING = 200  # llama.cpp's parser recurses on parentheses until its stack overflows
_NOT_PARENTHESES = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|#.*|[^()"\[#]+')
_DUMP = re.compile(r"\n(?:<state>| *\d+ \|)")  # after its reason, llguidance quotes its input
_BAD_CONTINUATION = (
    "the last assistant message is to be continued, but no JSON of the schema begins as it does;"
    " write the properties in the schema's order, and nothing before the JSON"
)


class Gbnf:
    """One reply's progress through a GBNF grammar. An invalid grammar raises ValueError."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        _check_nesting(text)
        with native.captured_errors() as errors:
            self._sampler = llama_cpp.llama_sampler_init_grammar(
                vocabulary.pointer, text.encode(), b"root"
            )
        if not self._sampler or "\0" in text:
            raise ValueError(
                str(native.explain_failure("the grammar is not valid GBNF", errors))[:300]
            )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._sampler)
        self._n_vocab = vocabulary.size
        self._candidates = Candidates(vocabulary.size)

    def allows(self, token: int) -> bool:
        self._candidates.set(np.zeros(1, np.float32), np.array([token]))
        self._candidates.apply(self._sampler)
        return bool(self._candidates.logits[0] == 0)

    def mask_if_refused(self, token: int) -> NDArray[np.bool_] | None:
        """Return None if the token is allowed, and otherwise the mask of those that are."""
        if self.allows(token):
            return None
        self._candidates.set(np.zeros(self._n_vocab, np.float32))
        self._candidates.apply(self._sampler)
        return np.equal(self._candidates.logits, 0)

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._sampler, token)


class GrammarMatcher:
    """One reply's progress through a schema or a tool call's grammar, on llguidance."""

    def __init__(self, matcher: LLMatcher, n_vocab: int) -> None:
        self._matcher = matcher
        self._n_vocab = n_vocab
        self._mask: NDArray[np.bool_] | None = None  # for the next token, once it is computed
        self._few_allowed_ids: Ids | None = None

    @classmethod
    def compiled(cls, text: str, vocabulary: Vocabulary) -> "GrammarMatcher":
        """Compile a grammar and compute its first mask, which is where some grammars explode."""
        prefix, grammar = split_guide(text)
        matcher = LLMatcher(vocabulary.guidance, grammar, log_level=0, limits=_LIMITS)
        result = cls(matcher, vocabulary.size)
        result.raise_if_failed()
        if prefix and not matcher.consume_tokens(vocabulary.guidance.greedy_tokenize(prefix)):
            raise ValueError(_BAD_CONTINUATION)
        result.token_mask()
        result.raise_if_failed()
        return result

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._n_vocab)

    def token_mask(self) -> NDArray[np.bool_]:
        """Return which tokens may come next: none, if the grammar has failed.

        The mask is kept, so a call made while the device works saves time later.
        """
        if self._mask is None:
            bits = np.zeros((self._n_vocab + 31) // 32 * 4, np.uint8)
            self._matcher.unsafe_compute_mask_ptr(bits.ctypes.data, bits.nbytes)
            if self._matcher.is_error():
                bits[:] = 0
            self._mask = np.unpackbits(bits, count=self._n_vocab, bitorder="little").view(np.bool_)
            few = np.count_nonzero(self._mask) <= _MAX_FEW_ALLOWED
            self._few_allowed_ids = np.flatnonzero(self._mask) if few else None
        return self._mask

    def few_allowed_ids(self) -> Ids | None:
        """Return the tokens that may come next, or None if there are many."""
        self.token_mask()
        return self._few_allowed_ids

    def accept(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)
        self.raise_if_failed()

    def forced_tokens(self) -> list[int]:
        """Return the next tokens that the grammar leaves no choice about."""
        return self._matcher.compute_ff_tokens()

    def raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(_DUMP.split(self._matcher.get_error())[0].split())
            raise ValueError(f"the schema cannot be enforced: {reason[:300]}")


def _check_nesting(text: str) -> None:
    depth = 0
    for bracket in _NOT_PARENTHESES.sub("", text):
        depth += 1 if bracket == "(" else -1
        if depth > MAX_NESTING:
            raise ValueError(f"the grammar nests deeper than the limit of {MAX_NESTING}")
