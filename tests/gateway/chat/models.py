"""Real templates, with vocabularies on which their grammars can be run."""

import random
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal, cast

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from gateway.chat.chat import Chat, Turn
from gateway.chat.conversation import Conversation, Message
from gateway.chat.events import CallArguments, CallStart, ChatEvent, Reasoning, Text
from protocol.model import SpecialToken, VocabularyInfo
from scripts.native import llama_cpp_tree
from worker.engine import native
from worker.engine.library import llama_cpp
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights

Markers = Literal["control", "user-defined", "text"]
MARKER_KINDS: tuple[Markers, ...] = ("control", "user-defined", "text")
ENDINGS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>", "<|calls|>"),
    *("<|tool_response>", "<｜end▁of▁sentence｜>", "<end_of_turn>", "<turn|>", "<seed:eos>"),
    *("<|end_of_text|>", "<|END_OF_TURN_TOKEN|>", "<|ifm|im_end|>", "<|end_of_msg|>", "[e~["),
    *("<end_of_sentence>", "<SPECIAL_12>", "<sep>", "<|role_end|>", "</assistant>", "<|eot|>"),
    *("<｜hy_eos:opensource｜>", "<|content_model_end_sampling|>", "<|assistant_end|>"),
)

_UNSPELLED = "<|constrain|> </ifm|think>"  # tokens that no template's source spells
_MARKER = re.compile(
    r'<\|[\w":]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\['
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|start_of_turn)>"
    r"|</?(?:ifm\||seed:|mm:|minimax:)\w+>"
)


@dataclass
class Folded:
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Model:
    chat: Chat
    info: VocabularyInfo
    pieces: list[bytes]
    tokenizer: LLTokenizer

    def __post_init__(self) -> None:
        self._ids: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            self._ids.setdefault(piece, []).append(token)
        self._by_first: dict[int, list[bytes]] = {}
        for piece in sorted(filter(None, self._ids), key=len, reverse=True):
            self._by_first.setdefault(piece[0], []).append(piece)

    def turn(self, *messages: Message, **fields: Any) -> Turn:
        return self.chat.prepare(Conversation(messages or (Message("user", "Hello"),), **fields))

    def accepts(self, grammar: str, text: str) -> bool:
        """Whether a model that wants to write `text`, in the longest tokens it may, can do so."""
        return self.refused(grammar, text) is None

    def refused(self, grammar: str, text: str) -> str | None:
        """The end of `text` that cannot be written."""
        matcher, rest = self._matcher(grammar), text.encode()
        while rest:
            allowed = self._allowed(matcher)
            starts = (piece for piece in self._by_first.get(rest[0], ()) if rest.startswith(piece))
            tokens = (token for start in starts for token in self._ids[start])
            if (token := next((t for t in tokens if allowed[t]), None)) is None:
                return rest.decode(errors="replace")
            matcher.consume_token(token)
            rest = rest[len(self.pieces[token]) :]
        return None if self._allowed(matcher)[self.info.eos] else ""

    def babble(self, turn: Turn, seed: int, limit: int = 1500) -> str | None:
        """What a worker would deliver of a random walk through the grammar, if it ends in time."""
        chance, matcher = random.Random(seed), self._matcher(turn.grammar)
        written: list[bytes] = []
        dropped = {token.id for token in self.info.special if token.control} - {*turn.keep_tokens}
        closing = [*b'"]}<>,', *(token.id for token in self.info.special)]
        for _ in range(limit):
            allowed = self._allowed(matcher)
            eager = [token for token in closing if allowed[token]]
            choices = eager if eager and chance.random() < 0.4 else np.flatnonzero(allowed)
            token = int(choices[chance.randrange(len(choices))])
            if token in self.tokenizer.eos_tokens:
                return b"".join(written).decode(errors="replace")
            matcher.consume_token(token)
            written += [] if token in dropped else [self.pieces[token]]
        return None

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.tokenizer, grammar, log_level=0)

    def _allowed(self, matcher: LLMatcher) -> np.ndarray:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        assert not matcher.is_error(), matcher.get_error()
        return np.unpackbits(bits, count=len(self.pieces), bitorder="little")


@cache
def source(name: str) -> str:
    if name == "chatml" or "{" in name:
        return name
    return (llama_cpp_tree() / "models" / "templates" / f"{name}.jinja").read_text()


def byte_model(template: str, markers: Markers = "control") -> Model:
    return _byte_model(template, markers)


@cache
def _byte_model(template: str, markers: Markers) -> Model:
    """A token for each byte, for a few runs that straddle lexemes, and for each marker."""
    found = [] if markers == "text" else _MARKER.findall(source(template) + _UNSPELLED)
    spellings = [*ENDINGS, "<s>", *sorted({*found, "<|im_start|>"} - {*ENDINGS})]
    pieces = [bytes([byte]) for byte in range(256)] + [b'{"', b'":', b'"}', b">\n", b"</", b"\n\n"]
    special = tuple(
        SpecialToken(token, text, markers == "control" or text in ENDINGS, text in ENDINGS)
        for token, text in enumerate(spellings, start=len(pieces))
    )
    pieces += [text.encode() for text in spellings]
    eos, bos = special[0].id, special[len(ENDINGS)].id
    info = VocabularyInfo(
        len(pieces), 2, special, bos, eos, -1, "<s>", "</s>", False, False, False, None
    )
    tokenizer = LLTokenizer(TokenizerWrapper(_ByteTokenizer(pieces, info)))
    return Model(Chat(source(template), info), info, pieces, tokenizer)


class _ByteTokenizer:
    def __init__(self, pieces: list[bytes], info: VocabularyInfo) -> None:
        self.eos_token_id, self.bos_token_id = info.eos, info.bos
        self.tokens = list(pieces)
        for token in info.special:
            if token.control or token.text.startswith("<"):
                self.tokens[token.id] = b"\xff" + pieces[token.id]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def real_vocabulary(name: str) -> Vocabulary:
    path = str(llama_cpp_tree() / "models" / f"ggml-vocab-{name}.gguf")
    native.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    pointer = llama_cpp.llama_model_load_from_file(path.encode(), params)
    return Vocabulary(cast(Weights, SimpleNamespace(pointer=pointer)))


@cache
def real_model(template: str, vocabulary: str) -> Model:
    real = real_vocabulary(vocabulary)
    pieces = [real.piece(token) for token in range(real.size)]
    with warnings.catch_warnings(action="ignore"):  # llguidance calls a deprecated name per token
        tokenizer = real.guidance
    info = real.info()
    return Model(Chat(source(template), info), info, pieces, tokenizer)


def parse(turn: Turn, chunks: Iterable[str]) -> Folded:
    parser = turn.parser()
    return fold([*(event for chunk in chunks for event in parser.feed(chunk)), *parser.finish()])


def fold(events: Iterable[ChatEvent]) -> Folded:
    folded, calling = Folded(), False
    for event in events:
        assert isinstance(event, CallStart) or event.text
        match event:
            case Text(text):
                folded.text += text
            case Reasoning(text):
                folded.reasoning += text
            case CallStart(index, _, name):
                assert index == len(folded.calls)
                folded.calls.append((name, ""))
            case CallArguments(index, text):
                assert calling and index == len(folded.calls) - 1
                folded.calls[index] = (folded.calls[index][0], folded.calls[index][1] + text)
        calling = isinstance(event, CallStart | CallArguments)
    return folded


def parse_in_every_split(turn: Turn, text: str) -> Folded:
    whole = parse(turn, [text])
    assert parse(turn, text) == whole
    for cut in range(1, len(text)):
        assert parse(turn, [text[:cut], text[cut:]]) == whole
    return whole
