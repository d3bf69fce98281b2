"""Keep client text from becoming special tokens.

A marker is the text of a special token. Before rendering, a placeholder goes into each marker in
client text, so that only the template's own markers are whole. The prompt is split at those, and
the placeholders are taken out.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

from gateway.http.fair_limiter import stop_if_abandoned
from protocol.model import SpecialToken

# Some vocabularies have user-defined tokens for runs of whitespace, words and HTML tags.
_HTML = (
    "a|b|i|s|u|em|h[1-6]|li|t[dhr]|ul|div|img|su[bp]|body|code|html|span|table|tbody|tfoot|thead"
    "|footer|iframe|strong|caption|blockquote"
)
_LOOKS_ORDINARY = re.compile(rf"\s+|\w+|</?(?:{_HTML})>")


class Escaper:
    """Escapes the markers of one vocabulary, and splits a rendered prompt into text and tokens."""

    def __init__(self, special: Iterable[SpecialToken], own_text: str) -> None:
        """`own_text` is what the template writes itself. No token in it is ordinary text."""
        self._tokens = {token.text: token for token in special if token.text}
        self.ordinary = [token for token in self._tokens.values() if _is_ordinary(token, own_text)]
        markers = self._tokens.keys() - {token.text for token in self.ordinary}
        self._marker = re.compile(_trie_regex(markers))
        self._marker_start = re.compile(f"(?=({self._marker.pattern})).", re.DOTALL)
        self._beginnings = {text[:end] for text in markers for end in range(1, len(text))}
        self._longest = max(map(len, markers), default=1)
        # Digits come through every filter unchanged. The lone 9 keeps it from overlapping itself.
        self._placeholder = "9" + "".join(secrets.choice("012345678") for _ in range(24))
        self._whole_token = re.compile(
            f"{self._placeholder}|({_trie_regex(self._tokens)})(?!{self._placeholder})"
        )

    def text(self, text: str, exempt: Collection[str] = ()) -> str:
        """Break every marker in `text`, except those that are part of an `exempt` string."""

        def break_marker(match: re.Match[str]) -> str:
            spared = any(match[1] in tag for tag in exempt)
            return match[0] if spared else match[0] + self._placeholder

        if self._marker.search(text):  # much the faster scan, and it seldom finds one
            text = self._marker_start.sub(break_marker, text)
        return self._break_ending(text)

    def escape_json(self, value: Any) -> Any:
        """Break the markers in all the strings and keys of a JSON value."""
        stop_if_abandoned()
        match value:
            case str():
                return self.text(value)
            case Mapping():
                return {
                    self._escape_key(key): self.escape_json(item) for key, item in value.items()
                }
            case list() | tuple():
                return [self.escape_json(item) for item in value]
            case _:
                return value

    def restore(self, text: str) -> str:
        """Remove the placeholders."""
        return text.replace(self._placeholder, "")

    def split(self, text: str) -> list[str | SpecialToken]:
        """Split `text` into its unbroken special tokens and the restored text between them."""
        pieces: list[str | SpecialToken] = []
        start = 0
        for match in self._whole_token.finditer(text):
            if match[1]:
                pieces += self.restore(text[start : match.start()]), self._tokens[match[1]]
                start = match.end()
        return [piece for piece in (*pieces, self.restore(text[start:])) if piece]

    def _break_ending(self, text: str) -> str:
        """Break a partial marker at the end, which the next text in the prompt could complete."""
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self._longest, -1), -1):
            if text[start:end] in self._beginnings:
                return text[: start + 1] + self._placeholder + text[start + 1 :]
        return text

    def _escape_key(self, key: str) -> str:
        """Escape a key. Some templates write it as an XML tag, which could complete a marker."""
        if self._marker.match(f"<{key}>") or self._marker.match(f"</{key}>"):
            return self.text(key[:1]) + self._placeholder + self.text(key[1:])
        return self.text(key)


def _is_ordinary(token: SpecialToken, own_text: str) -> bool:
    """Return whether the model reads this token as plain text, so it must not be broken."""
    if token.control or token.ends_generation or not _LOOKS_ORDINARY.fullmatch(token.text):
        return False
    return token.text.isspace() or token.text not in own_text


def _trie_regex(texts: Collection[str]) -> str:
    """Return a regex for the longest of `texts`. It is a trie, because there can be thousands."""
    branches: list[str] = [
        re.escape(first) + _trie_regex([text[1:] for text in group])
        for first, group in groupby(sorted(filter(None, texts)), key=lambda text: text[0])
    ]
    if "" in texts:
        branches.append("")
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
