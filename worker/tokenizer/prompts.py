"""Prompts made of text and token ids, as token ids."""

import re
from collections.abc import Sequence
from itertools import pairwise

from protocol.tasks import Piece, SpecialTokenMode
from protocol.tokens import unpack
from worker.engine.vocabulary import Vocabulary

_SPACE = " \t\n\v\f\r"


class PromptTokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        spellings = vocabulary.markers.values()
        self._marker = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._newline = vocabulary.tokenize("\n")

    def tokenize(
        self, pieces: Sequence[Piece], add_special: bool, spelling: SpecialTokenMode
    ) -> list[int]:
        tokens: list[int] = []
        for place, piece in enumerate(pieces):
            if isinstance(piece, bytes):
                tokens += unpack(piece)
            elif spelling is SpecialTokenMode.ALL_AS_TEXT:
                tokens += self._as_text(
                    self._stripped(piece, tokens[-1:], pieces[place + 1 : place + 2])
                )
            else:
                first, parse = add_special and place == 0, spelling is SpecialTokenMode.PARSED
                tokens += self._vocabulary.tokenize(piece, add_special=first, parse_special=parse)
        return tokens

    def _stripped(self, text: str, before: list[int], after: Sequence[Piece]) -> str:
        """Some special tokens swallow the white space beside them, as they do when parsed."""
        if before and self._vocabulary.strips_right(before[0]):
            text = text.lstrip(_SPACE)
        if (
            after
            and isinstance(after[0], bytes)
            and self._vocabulary.strips_left(unpack(after[0])[0])
        ):
            text = text.rstrip(_SPACE)
        return text

    def _as_text(self, text: str) -> list[int]:
        """llama.cpp always matches user-defined tokens, so each is tokenized in two halves."""
        cuts = [0]
        while found := self._marker.search(text, cuts[-1]):
            cuts.append(found.start() + 1)
        first, *rest = (text[start:end] for start, end in pairwise([*cuts, len(text)]))
        return self._vocabulary.tokenize(first) + [
            t for part in rest for t in self._continuation(part)
        ]

    def _continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. Let a newline take it, and drop the newline."""
        tokens, n = self._vocabulary.tokenize("\n" + text), len(self._newline)
        return tokens[n:] if tokens[:n] == self._newline else self._vocabulary.tokenize(text)
