"""The grammars of recent replies. An agent sends the same dozens of tools with every turn."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256

from gateway.chat.conversation import Conversation
from gateway.chat.escaping import Escaper
from gateway.chat.formats.format import Format
from gateway.chat.formats.grammar import ReplyGrammar
from gateway.chat.lark import Lark
from gateway.chat.reply import Reply

_KEPT = 16


class Grammars:
    def __init__(self, escaper: Escaper) -> None:
        self._escaper = escaper
        self._entry: Callable[[Format, bytes], list[str]] = lru_cache(_KEPT)(lambda *_: [])

    def of(self, format: Format, reply: Reply, conversation: Conversation) -> str:
        asked = (replace(conversation, messages=()), replace(reply, tools={}, schema=None))
        entry = self._entry(format, sha256(ascii(asked).encode()).digest())
        if not entry:
            entry.append(ReplyGrammar(format, reply, Lark(self._escaper)).finish())
        return entry[0]
