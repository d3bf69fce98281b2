"""A cache of reply grammars. An agent sends the same dozens of tools with every turn."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256

from gateway.chat.conversation import Conversation
from gateway.chat.escaping import Escaper
from gateway.chat.formats.format import Format
from gateway.chat.formats.grammar import ReplyGrammar
from gateway.chat.lark import LarkBuilder
from gateway.chat.reply import ReplySpec

_CAPACITY = 16


class GrammarCache:
    """The most recently used grammars for one vocabulary."""

    def __init__(self, escaper: Escaper) -> None:
        self._escaper = escaper
        # A request is not hashable, so the cache maps its digest to a list that `get` fills.
        self._entry: Callable[[Format, bytes], list[str]] = lru_cache(_CAPACITY)(lambda *_: [])

    def get(self, format: Format, reply: ReplySpec, conversation: Conversation) -> str:
        """Return the reply's grammar, and build it if it is not cached."""
        key = (replace(conversation, messages=()), replace(reply, tools={}, schema=None))
        entry = self._entry(format, sha256(ascii(key).encode()).digest())
        if not entry:
            entry.append(ReplyGrammar(format, reply, LarkBuilder(self._escaper)).build())
        return entry[0]
