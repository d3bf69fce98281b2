"""Tokenize prompts that mix text and token ids."""

import re
from collections.abc import Sequence
from itertools import pairwise

from protocol.tasks import Piece, SpecialTokenMode
from protocol.tokens import unpack
from worker.engine.vocabulary import Vocabulary

_SPACE = " \t\n\v\f\r"


class PromptTokenizer:
    """Tokenizes prompts, and can keep a client's text from becoming special tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        alternatives = "|".join(map(re.escape, vocabulary.markers.values()))
        self._marker = re.compile(alternatives or "(?!)")  # an empty pattern would always match
        self._newline = vocabulary.tokenize("\n")

    def tokenize(
        self, pieces: Sequence[Piece], add_special: bool, mode: SpecialTokenMode
    ) -> list[int]:
        """Return a prompt's tokens. A piece is text, or packed token ids."""
        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, bytes):
                tokens += unpack(piece)
            elif mode is SpecialTokenMode.ALL_AS_TEXT:
                following = pieces[index + 1] if index + 1 < len(pieces) else None
                tokens += self._tokenize_plain(self._strip_spaces(piece, tokens, following))
            else:
                tokens += self._vocabulary.tokenize(
                    piece,
                    add_special=add_special and index == 0,
                    parse_special=mode is SpecialTokenMode.PARSED,
                )
        return tokens

    def _strip_spaces(self, text: str, before: list[int], after: Piece | None) -> str:
        """Strip the whitespace that the special tokens beside the text would swallow if parsed."""
        if before and self._vocabulary.strips_right(before[-1]):
            text = text.lstrip(_SPACE)
        if isinstance(after, bytes) and self._vocabulary.strips_left(unpack(after)[0]):
            text = text.rstrip(_SPACE)
        return text

    def _tokenize_plain(self, text: str) -> list[int]:
        """Tokenize plain text. llama.cpp always matches user-defined tokens, so cut each in two."""
        cuts = [0]
        while found := self._marker.search(text, cuts[-1]):
            cuts.append(found.start() + 1)
        first, *rest = (text[start:end] for start, end in pairwise([*cuts, len(text)]))
        tokens = self._vocabulary.tokenize(first)
        return tokens + [token for part in rest for token in self._tokenize_continuation(part)]

    def _tokenize_continuation(self, text: str) -> list[int]:
        """Tokenize without SentencePiece's leading space. A newline takes it, and is dropped."""
        tokens = self._vocabulary.tokenize("\n" + text)
        n = len(self._newline)
        return tokens[n:] if tokens[:n] == self._newline else self._vocabulary.tokenize(text)
