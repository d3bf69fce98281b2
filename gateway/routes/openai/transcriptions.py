"""/v1/audio/transcriptions: a chat of one message, which asks for the words in a sound."""

from collections.abc import Sequence
from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from gateway.chat.conversation import Message
from gateway.generation.body import GenerationBody
from gateway.generation.choices import Choice, Delta, Usage, text_of
from gateway.generation.conversation import chat_generation, conversation_for
from gateway.generation.params import read_params
from gateway.http.body import validate
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Route
from gateway.http.form import read_form
from gateway.http.sse import event
from gateway.routes.call import Call
from gateway.routes.errors import fields_renamed
from gateway.routes.rendering import Renderer, generate
from protocol.media import Modality
from protocol.model import Purpose

_QUESTION = "Transcribe audio to text"
_LFM2_SIGN, _LFM2_ORDER = "<|tool_list_start|>", "Perform ASR."  # it was trained on just that


class TranscriptionBody(GenerationBody):
    prompt: str = ""
    language: str = Field("", max_length=64)
    response_format: Literal["json", "text"] = "json"
    n: int = Field(1, ge=1, le=1)


class TranscriptRenderer(Renderer):
    def __init__(self, as_text: bool) -> None:
        self._as_text = as_text

    def whole(self, choices: Sequence[Choice]) -> Any:
        return web.Response(text=choices[0].text) if self._as_text else _done(choices)

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        text = text_of(delta.events)
        return event({"type": "transcript.text.delta", "delta": text}) if text else b""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return event(_done(choices)) + b"data: [DONE]\n\n"


def _done(choices: Sequence[Choice]) -> dict[str, Any]:
    used = Usage.of(choices)
    usage = {
        "type": "tokens",
        "input_tokens": used.prompt,
        "output_tokens": used.generated,
        "total_tokens": used.prompt + used.generated,
        "input_tokens_details": {"cached_tokens": used.cached},
    }
    return {"type": "transcript.text.done", "text": choices[0].text, "usage": usage}


def _messages(body: TranscriptionBody, template: str, marker: str) -> tuple[Message, ...]:
    language = f" (language: {body.language})" if body.language else ""
    if _LFM2_SIGN in template:
        return Message("system", _LFM2_ORDER), Message("user", body.prompt + language + marker)
    return (Message("user", (body.prompt or _QUESTION) + language + marker),)


async def transcriptions(call: Call) -> web.StreamResponse:
    """The words in a sound. The body is a multipart form, with the sound as its `file`."""
    call.data, files = await read_form(call.http, call.settings.client_timeout, call.claim)
    body = validate(TranscriptionBody, call.data)
    served = await call.admit(body, Purpose.COMPLETION)
    if Modality.AUDIO not in served.info.modalities:
        problem = "does not read audio; start it with a projector that does (--mmproj)"
        raise ApiError(501, f"the model {served.name} {problem}")
    if "file" not in files:
        raise invalid("file", "upload the sound under this name, as with curl -F file=@talk.wav")
    marker = call.use.media.mark(Modality.AUDIO, "file", files["file"])
    messages = _messages(body, served.chat.source, marker)
    conversation = conversation_for(served, messages=messages, reasoning_format="deepseek")
    with fields_renamed({"messages": "file", "n_predict": "max_tokens"}):
        params = await read_params(call.data, call.use)
        generation = await chat_generation(conversation, params, call.use)
        renderer = TranscriptRenderer(body.response_format == "text")
        return await generate(call, body, generation, renderer)


ROUTES = (Route("POST", ("/v1/audio/transcriptions", "/audio/transcriptions"), transcriptions),)
