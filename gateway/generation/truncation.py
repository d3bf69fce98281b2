"""Cuts tokens off an input, for a request that asks for that."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, field_validator

from gateway.http.body import ModelBody
from protocol.media import prefix_of_whole_spans
from protocol.model import ModelInfo, VocabularyInfo
from protocol.tokens import count, pack, unpack

Side = Literal["left", "right"]  # the one that loses tokens
_COHERE_SIDES: dict[str, Side] = {"start": "left", "end": "right", "left": "left", "right": "right"}


class TruncatedBody(ModelBody):
    """A body with vLLM's fields for truncating a prompt."""

    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="-1 for as many as fit")
    truncation_side: Side | None = Field(
        None, validation_alias=AliasChoices("truncation_side", "truncation_direction")
    )

    @field_validator("truncation_side", mode="before")
    @classmethod
    def _lower_side(cls, side: Any) -> Any:
        return side.lower() if isinstance(side, str) else side

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _refuse_zero(cls, n: int) -> int:
        if not n:
            raise ValueError("give the number of tokens to keep, or -1 for as many as fit")
        return n

    def prompt_limit(self, n_ctx: int, n_predict: int) -> int | None:
        """Return how many tokens a prompt may keep, or None if it is not to be cut."""
        if (asked := self.truncate_prompt_tokens) is None or 0 < asked < n_ctx:
            return asked
        return n_ctx - min(max(n_predict, 1), n_ctx // 2)

    def cut_prompt(self, tokens: bytes, info: ModelInfo, n_predict: int) -> bytes:
        """Cut a prompt as the request asks. By default, it keeps its end."""
        limit = self.prompt_limit(info.n_ctx, n_predict)
        if limit is None:
            return tokens
        return cut_keeping_special(tokens, limit, self.truncation_side or "left", info.vocabulary)


class EncoderBody(TruncatedBody):
    """A body to embed or rank. It adds `truncate`, of TEI, Jina, Ollama, Voyage and Cohere."""

    truncate: bool | Literal["none", "start", "end", "left", "right"] | None = Field(
        None, validation_alias=AliasChoices("truncate", "truncation")
    )

    @field_validator("truncate", mode="before")
    @classmethod
    def _lower_truncate(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @property
    def side(self) -> Side:
        return self.truncation_side or _COHERE_SIDES.get(str(self.truncate), "right")

    def input_limit(self, n_ctx: int, *, by_default: bool = False) -> int | None:
        """Return how many tokens an input may keep, or None if it is not to be cut."""
        if asked := self.truncate_prompt_tokens:
            return n_ctx if asked < 0 else min(asked, n_ctx)
        wanted = by_default if self.truncate is None else self.truncate not in (False, "none")
        return n_ctx if wanted else None


def cut(tokens: bytes, limit: int, side: Side) -> bytes:
    """Cut tokens off one side, down to the limit. A span of media is never split."""
    if (excess := count(tokens) - max(limit, 0)) <= 0:
        return tokens
    ids = unpack(tokens)
    if side == "right":
        return pack(ids[: prefix_of_whole_spans(ids, len(ids) - excess)])
    while excess < len(ids) and prefix_of_whole_spans(ids[excess - 1 : excess], 1) == 0:
        excess += 1  # a span of media goes whole
    return pack(ids[excess:])


def cut_keeping_special(tokens: bytes, limit: int, side: Side, vocabulary: VocabularyInfo) -> bytes:
    """Cut a text, but keep the BOS, EOS or SEP around it if some of the text can stay too."""
    if count(tokens) <= limit:
        return tokens
    ids = unpack(tokens)
    closes = vocabulary.add_eos or vocabulary.add_sep
    head = ids[:1] if vocabulary.add_bos and ids[0] == vocabulary.bos else []
    tail = ids[-1:] if closes and ids[-1] in (vocabulary.eos, vocabulary.sep) else []
    if (room := limit - len(head) - len(tail)) < 1:
        return cut(tokens, limit, side)
    return pack(head) + cut(pack(ids[len(head) : len(ids) - len(tail)]), room, side) + pack(tail)


def divide_limit(first: bytes, second: bytes, room: int) -> tuple[int, int]:
    """Return how many tokens each of two texts may keep. The longer one loses them first."""
    n_first = min(count(first), max(room - count(second), room // 2))
    return n_first, room - n_first
