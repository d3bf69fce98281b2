"""The types of speculative decoding that the gateway and its workers share."""

from dataclasses import dataclass
from enum import StrEnum

REPLY_CONTEXT = 32  # tokens of its prompt that a reply is remembered with


class DraftSource(StrEnum):
    """Where a draft's tokens come from."""

    PREDICTION = "prediction"  # the text that the client expects
    CONTEXT = "context"  # the request's own prompt and reply
    REPLIES = "replies"  # the replies to earlier requests
    MODEL = "model"  # a draft model
    MTP = "mtp"  # a multi-token prediction head


@dataclass(frozen=True, slots=True)
class DraftCount:
    """How many tokens one source drafted for a task, and how many of them were accepted."""

    source: str  # not a DraftSource, since a newer worker may have more sources
    n_drafted: int
    n_accepted: int


@dataclass(frozen=True, slots=True)
class PastReply:
    """A finished reply to draft from. Only tasks with the same owner and salt may use it."""

    owner: str
    salt: str
    tokens: bytes  # up to REPLY_CONTEXT tokens from the end of its prompt, and then the reply
