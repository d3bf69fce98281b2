"""A model's tokenizer: from text to tokens and back."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from llguidance import LLTokenizer

from protocol.model import NO_TOKEN, FillInTokens, SpecialToken, VocabularyInfo
from worker.engine.library import llama_cpp
from worker.engine.native import Pointer
from worker.engine.weights import Weights

_HIDDEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _HIDDEN | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_LONG_BYTES = 2**14
_SPECIALS_A_CALL = 256
_PLACEHOLDER = re.compile(b"\xff\xfe*")  # masks a special token's text; UTF-8 has neither byte


class Vocabulary:
    """llama.cpp's vocabulary of one model, with what is known of its special tokens."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.pointer: Pointer = llama_cpp.llama_model_get_vocab(weights.pointer)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.pointer)
        self._pieces: dict[int, bytes] = {}
        attributes = [llama_cpp.llama_vocab_get_attr(self.pointer, t) for t in range(self.size)]
        self._special = {token: bits for token, bits in enumerate(attributes) if bits & _SPECIAL}
        # Control and unknown tokens, which a reply does not show.
        self.hidden = frozenset(token for token, bits in self._special.items() if bits & _HIDDEN)
        texts = ((t, llama_cpp.llama_vocab_get_text(self.pointer, t)) for t in self._special)
        self._longest_first = sorted(  # as llama.cpp matches them
            (entry for entry in texts if entry[1]), key=lambda entry: -len(entry[1])
        )
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(self.pointer, ctypes.byref(count))
        self.suppressed: list[int] = suppressed[: count.value] if suppressed else []

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        data = text.encode()
        parts = [data]
        if len(data) > _LONG_BYTES:
            parts = list(self._split_at_specials(data, parse_special))
        if len(parts) == 1:
            return self._tokenize(data, add_special, parse_special)
        tokens = self._tokenize(parts[0], False, parse_special)
        for part in parts[1:]:
            tokens += self._tokenize(part, False, parse_special)[1:]
        # A short text shows which tokens llama.cpp adds before and after.
        plain = self.tokenize("a")
        framed = self.tokenize("a", add_special=add_special)
        start = framed.index(plain[0])
        return framed[:start] + tokens + framed[start + len(plain) :]

    def _split_at_specials(self, data: bytes, parse_special: bool) -> Iterator[bytes]:
        """Split a text into parts with few special tokens, in which llama.cpp is quadratic.

        Each part begins with the token that ended the last, which may strip space on either side.
        """
        masked = data
        start = 0
        for token, text in self._longest_first:
            if parse_special or token not in self.hidden:
                masked = masked.replace(text, b"\xff".ljust(len(text), b"\xfe"))
        for special in islice(
            _PLACEHOLDER.finditer(masked), _SPECIALS_A_CALL, None, _SPECIALS_A_CALL
        ):
            yield data[start : special.end()]
            start = special.start()
        yield data[start:]

    def _tokenize(self, data: bytes, add_special: bool, parse_special: bool) -> list[int]:
        capacity = len(data) + 8
        while True:
            tokens = (ctypes.c_int32 * capacity)()
            n = llama_cpp.llama_tokenize(
                self.pointer, data, len(data), tokens, capacity, add_special, parse_special
            )
            if n >= 0:
                return list(tokens[:n])
            capacity = -n

    def piece(self, token: int) -> bytes:
        """Return a token's bytes, even for a control token."""
        if token not in self._pieces:
            buffer = ctypes.create_string_buffer(256)
            while True:
                n = llama_cpp.llama_token_to_piece(
                    self.pointer, token, buffer, len(buffer), 0, True
                )
                if n >= 0:
                    break
                buffer = ctypes.create_string_buffer(-n)
            self._pieces[token] = buffer[:n]  # type: ignore[assignment]
        return self._pieces[token]

    def strips_left(self, token: int) -> bool:
        return bool(self._special.get(token, 0) & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP)

    def strips_right(self, token: int) -> bool:
        return bool(self._special.get(token, 0) & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)

    def check(self, tokens: Sequence[int]) -> None:
        """Raise ValueError for an id out of range, which would end the process in llama.cpp."""
        ids = np.asarray(tokens)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.size:
            raise ValueError(f"a token id is outside the vocabulary of {self.size}")

    @cached_property
    def ending(self) -> frozenset[int]:
        """The end-of-generation tokens."""
        return frozenset(
            token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(self.pointer, token)
        )

    @cached_property
    def markers(self) -> dict[int, str]:
        """The user-defined tokens that may mark structure, unlike those of only white space."""
        texts = {token: self._text_of(token) for token in self._special.keys() - self.hidden}
        return {token: text for token, text in texts.items() if len(text.strip(" \t\r\n▁")) > 1}

    @cached_property
    def guidance(self) -> LLTokenizer:
        """llguidance's view of the vocabulary. It takes about half a second to build."""
        from llguidance.llamacpp import lltokenizer_from_vocab  # it imports llama_cpp by itself

        eos = llama_cpp.llama_vocab_eos(self.pointer)
        ending = sorted(self.ending, key=lambda token: token != eos)
        return lltokenizer_from_vocab(self.pointer, eos_token=ending)

    def info(self) -> VocabularyInfo:
        fill_in = FillInTokens(
            llama_cpp.llama_vocab_fim_pre(self.pointer),
            llama_cpp.llama_vocab_fim_suf(self.pointer),
            llama_cpp.llama_vocab_fim_mid(self.pointer),
            llama_cpp.llama_vocab_fim_rep(self.pointer),
            llama_cpp.llama_vocab_fim_sep(self.pointer),
        )
        has_fill_in = NO_TOKEN not in (fill_in.prefix, fill_in.suffix, fill_in.middle)
        return VocabularyInfo(
            size=self.size,
            type=llama_cpp.llama_vocab_type(self.pointer),
            special=tuple(
                SpecialToken(id, self._text_of(id), id in self.hidden, id in self.ending)
                for id in sorted(self.hidden | self.markers.keys())
            ),
            bos=llama_cpp.llama_vocab_bos(self.pointer),
            eos=llama_cpp.llama_vocab_eos(self.pointer),
            sep=llama_cpp.llama_vocab_sep(self.pointer),
            bos_text=self._text_of(llama_cpp.llama_vocab_bos(self.pointer)),
            eos_text=self._text_of(llama_cpp.llama_vocab_eos(self.pointer)),
            add_bos=bool(llama_cpp.llama_vocab_get_add_bos(self.pointer)),
            add_eos=bool(llama_cpp.llama_vocab_get_add_eos(self.pointer)),
            add_sep=bool(llama_cpp.llama_vocab_get_add_sep(self.pointer)),
            fill_in=fill_in if has_fill_in else None,
        )

    def _text_of(self, token: int) -> str:
        if token == NO_TOKEN:
            return ""
        return str(llama_cpp.llama_vocab_get_text(self.pointer, token).decode(errors="replace"))
