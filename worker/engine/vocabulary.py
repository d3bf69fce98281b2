"""Text to tokens and back."""

import ctypes
from collections.abc import Sequence
from functools import cached_property

import llama_cpp
import numpy as np
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from protocol.model import NO_TOKEN, FillInTokens, SpecialToken, VocabularyInfo
from worker.engine.native import Pointer
from worker.engine.weights import Weights

_HIDDEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _HIDDEN | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class Vocabulary:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.pointer: Pointer = llama_cpp.llama_model_get_vocab(weights.pointer)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.pointer)
        self._pieces: dict[int, bytes] = {}
        attributes = [llama_cpp.llama_vocab_get_attr(self.pointer, t) for t in range(self.size)]
        self._special = {token: bits for token, bits in enumerate(attributes) if bits & _SPECIAL}
        self.hidden = frozenset(token for token, bits in self._special.items() if bits & _HIDDEN)
        self.ending = frozenset(
            token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(self.pointer, token)
        )
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(self.pointer, ctypes.byref(count))
        self.suppressed: list[int] = suppressed[: count.value] if suppressed else []

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (ctypes.c_int32 * room)()
            n = llama_cpp.llama_tokenize(
                self.pointer, data, len(data), tokens, room, add_special, parse_special
            )
            if n >= 0:
                return list(tokens[:n])
            room = -n

    def piece(self, token: int) -> bytes:
        """A token's bytes, a control token's spelling included."""
        if token not in self._pieces:
            buffer = ctypes.create_string_buffer(256)
            while (
                n := llama_cpp.llama_token_to_piece(
                    self.pointer, token, buffer, len(buffer), 0, True
                )
            ) < 0:
                buffer = ctypes.create_string_buffer(-n)
            self._pieces[token] = buffer[:n]  # type: ignore[assignment]
        return self._pieces[token]

    def strips_left(self, token: int) -> bool:
        return bool(self._special.get(token, 0) & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP)

    def strips_right(self, token: int) -> bool:
        return bool(self._special.get(token, 0) & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)

    def check(self, tokens: Sequence[int]) -> None:
        """An id out of range would end the process inside llama.cpp."""
        ids = np.asarray(tokens)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.size:
            raise ValueError(f"a token id is outside the vocabulary of {self.size}")

    @cached_property
    def markers(self) -> dict[int, str]:
        """User-defined tokens that may mark structure, unlike those that only spell white space."""
        spellings = {token: self._spelling(token) for token in self._special.keys() - self.hidden}
        return {token: text for token, text in spellings.items() if len(text.strip(" \t\r\n▁")) > 1}

    @cached_property
    def guidance(self) -> LLTokenizer:
        """llguidance's view of the vocabulary. It takes about half a second to build."""
        eos = llama_cpp.llama_vocab_eos(self.pointer)
        ending = sorted(self.ending, key=lambda token: token != eos)
        return lltokenizer_from_vocab(self.pointer, eos_token=ending)

    def info(self) -> VocabularyInfo:
        def token(name: str) -> int:
            return int(getattr(llama_cpp, f"llama_vocab_{name}")(self.pointer))

        fill_in = FillInTokens(
            *(token(f"fim_{part}") for part in ("pre", "suf", "mid", "rep", "sep"))
        )
        return VocabularyInfo(
            size=self.size,
            type=llama_cpp.llama_vocab_type(self.pointer),
            special=tuple(
                SpecialToken(id, self._spelling(id), id in self.hidden, id in self.ending)
                for id in sorted(self.hidden | self.markers.keys())
            ),
            bos=token("bos"),
            eos=token("eos"),
            sep=token("sep"),
            bos_text=self._spelling(token("bos")),
            eos_text=self._spelling(token("eos")),
            add_bos=bool(token("get_add_bos")),
            add_eos=bool(token("get_add_eos")),
            add_sep=bool(token("get_add_sep")),
            fill_in=None
            if NO_TOKEN in (fill_in.prefix, fill_in.suffix, fill_in.middle)
            else fill_in,
        )

    def _spelling(self, token: int) -> str:
        if token == NO_TOKEN:
            return ""
        return str(llama_cpp.llama_vocab_get_text(self.pointer, token).decode(errors="replace"))
