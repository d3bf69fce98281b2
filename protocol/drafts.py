"""Where drafts come from, and what workers and the gateway tell each other of them."""

from dataclasses import dataclass
from enum import StrEnum

REPLY_CONTEXT = 32  # tokens of its prompt that a reply is remembered with


class DraftSource(StrEnum):
    PREDICTION = "prediction"
    CONTEXT = "context"  # the request's own prompt and reply
    REPLIES = "replies"  # those of earlier requests
    MODEL = "model"
    MTP = "mtp"


@dataclass(frozen=True, slots=True)
class DraftCount:
    source: str  # text, since a later worker may have more than we know
    n_drafted: int
    n_accepted: int


@dataclass(frozen=True, slots=True)
class PastReply:
    """It drafts only for tasks with the same owner and salt."""

    owner: str
    salt: str
    tokens: bytes  # after the end of its prompt
