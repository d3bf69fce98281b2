"""OpenAI's predicted output: text that the reply is expected to be much like."""

from typing import Any, Literal

from pydantic import field_validator, model_validator

from gateway.generation.use import ModelUse
from gateway.http.body import Body
from protocol.tasks import SpecialTokenMode
from protocol.tokens import TOKEN_BYTES

_TOKEN_CHARACTERS = 6  # more than most texts have
_SPARE_TOKENS = 512  # beyond twice the reply's limit, for what an edit takes out


class PredictedText(Body):
    """One part of a prediction's content."""

    type: Literal["text"] = "text"
    text: str


class Prediction(Body):
    """A request's `prediction`. It, or its content, may be a bare text."""

    type: Literal["content"] = "content"
    content: list[PredictedText]

    @model_validator(mode="before")
    @classmethod
    def _bare_text(cls, data: Any) -> Any:
        return {"content": data} if isinstance(data, str) else data

    @field_validator("content", mode="before")
    @classmethod
    def _one_part(cls, content: Any) -> Any:
        return [{"text": content}] if isinstance(content, str) else content


async def tokenize_prediction(
    prediction: Prediction | None, n_predict: int, use: ModelUse
) -> bytes:
    """Tokenize as much of a prediction as the reply could reach, if the model drafts at all."""
    info = use.served.info
    if not (prediction and info.speculates):
        return b""
    most = info.n_ctx if n_predict < 0 else min(2 * n_predict + _SPARE_TOKENS, info.n_ctx)
    text = "".join(part.text for part in prediction.content)[: most * _TOKEN_CHARACTERS]
    [tokens] = await use.tokenize([[text]], special_tokens=SpecialTokenMode.PARSED)
    return tokens[: most * TOKEN_BYTES]
