"""/v1/audio/transcriptions: a chat of one message, which asks for the words in a sound."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from aiohttp import web
from pydantic import Field

from gateway.chat.conversation import Message
from gateway.generation.body import GenerationBody
from gateway.generation.choices import Choice, Delta, Usage, text_of
from gateway.generation.conversation import chat_generation, make_conversation
from gateway.generation.generate import Generation
from gateway.generation.params import read_params
from gateway.generation.use import ModelUse
from gateway.http.body import validate
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Route
from gateway.http.form import read_form
from gateway.http.sse import event
from gateway.routes.call import Call
from gateway.routes.errors import rename_fields
from gateway.routes.renderer import Renderer
from gateway.routes.respond import admit_and_respond
from protocol.media import Modality

_QUESTION = "Transcribe audio to text"
_LFM2_SIGN = "<|tool_list_start|>"  # a template with this is LFM2's
_LFM2_INSTRUCTION = "Perform ASR."  # the one instruction that LFM2 was trained on


class TranscriptionBody(GenerationBody):
    """The text fields of a transcription's form."""

    prompt: str = ""
    language: str = Field("", max_length=64)
    response_format: Literal["json", "text"] = "json"
    n: int = Field(1, ge=1, le=1)


class TranscriptRenderer(Renderer):
    """Writes a transcript as JSON, as plain text or as a stream."""

    field_names: ClassVar = {"messages": "file", "n_predict": "max_tokens"}

    def __init__(self, as_text: bool) -> None:
        self._as_text = as_text

    def whole(self, choices: Sequence[Choice]) -> Any:
        return choices[0].text if self._as_text else _transcript_json(choices)

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        text = text_of(delta.events)
        return event({"type": "transcript.text.delta", "delta": text}) if text else b""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return event(_transcript_json(choices)) + b"data: [DONE]\n\n"


def _transcript_json(choices: Sequence[Choice]) -> dict[str, Any]:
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
        return Message("system", _LFM2_INSTRUCTION), Message(
            "user", body.prompt + language + marker
        )
    return (Message("user", (body.prompt or _QUESTION) + language + marker),)


async def build_transcription(
    body: TranscriptionBody, fields: dict[str, Any], use: ModelUse, sound: bytes | None
) -> tuple[Generation, TranscriptRenderer]:
    """Return what to generate for the form's file, and how to write its transcript."""
    served = use.served
    if Modality.AUDIO not in served.info.modalities:
        problem = "does not read audio; start it with a projector that does (--mmproj)"
        raise ApiError(501, f"the model {served.name} {problem}")
    if sound is None:
        raise invalid("file", "upload the sound under this name, as with curl -F file=@talk.wav")
    marker = use.media.mark(Modality.AUDIO, "file", sound)
    messages = _messages(body, served.chat.source, marker)
    conversation = make_conversation(served, messages=messages, reasoning_format="deepseek")
    with rename_fields(TranscriptRenderer.field_names):
        generation = await chat_generation(conversation, await read_params(fields, use), use)
    return generation, TranscriptRenderer(body.response_format == "text")


async def transcriptions(call: Call) -> web.StreamResponse:
    """The words in a sound. The body is a multipart form, with the sound as its `file`."""
    call.data, files = await read_form(call.http, call.settings.client_timeout, call.claim)
    body = validate(TranscriptionBody, call.data)
    build = partial(build_transcription, sound=files.get("file"))
    return await admit_and_respond(call, body, build)


ROUTES = (Route("POST", ("/v1/audio/transcriptions", "/audio/transcriptions"), transcriptions),)
