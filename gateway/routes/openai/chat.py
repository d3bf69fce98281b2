"""/v1/chat/completions, and the routes that show its prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web

from gateway.chat.conversation import Conversation
from gateway.chat.events import ChatEvent, Reasoning, Text
from gateway.generation.catalog import ServedModel
from gateway.generation.choices import Choice, Delta
from gateway.generation.conversation import chat_generation, render_turn
from gateway.generation.generate import Generation
from gateway.generation.params import ParamFields, read_params
from gateway.generation.scores import StoredScore, scores_json
from gateway.generation.use import ModelUse
from gateway.http.errors import invalid
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from gateway.routes.counting import count_input_tokens
from gateway.routes.errors import as_openai_chat
from gateway.routes.llamacpp import control
from gateway.routes.openai.calls import CallWriter
from gateway.routes.openai.chunks import ChunkRenderer, Part
from gateway.routes.openai.messages import ChatBody, read_conversation
from gateway.routes.respond import respond
from gateway.routes.resumable import run_resumable
from protocol.model import Purpose


class ChatRenderer(ChunkRenderer):
    """Writes the choices of a chat completion."""

    def __init__(self, body: ChatBody, served: ServedModel) -> None:
        super().__init__(body, served, "chatcmpl", "chat.completion", "chat.completion.chunk")
        self._calls = CallWriter(body)
        self._shows_reasoning = body.include_reasoning

    def whole_part(self, choice: Choice) -> Part:
        message: dict[str, Any] = {"role": "assistant", "content": choice.text}
        if self._shows_reasoning and (reasoning := choice.reasoning):
            message["reasoning_content"] = reasoning
        if choice.calls:
            message["content"] = message["content"] or None
            message |= self._calls.whole(choice)
        return {
            "index": choice.index,
            "message": message,
            "logprobs": _logprobs(choice, choice.scores),
        }

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b"".join(
            self.chunk([_part(c, {"role": "assistant", "content": ""})]) for c in choices
        )

    def parts(self, choice: Choice, delta: Delta) -> list[Part]:
        changes = [self._delta_json(choice, event) for event in delta.events]
        if delta.output.ended:
            changes.append(self._calls.last_delta_json(choice))
        parts = [_part(choice, change) for change in changes if change]
        if delta.output.ended and not parts and self._is_empty(choice):
            # `vllm bench serve` counts a reply as failed if no chunk after the first has content.
            parts = [_part(choice, {"content": ""})]
        if delta.output.scores:
            parts = parts or [_part(choice, {})]
            parts[-1]["logprobs"] = _logprobs(choice, delta.output.scores)
        return parts

    def empty_part(self, choice: Choice) -> Part:
        return _part(choice, {})

    def finish_reason(self, choice: Choice) -> str | None:
        reason = choice.finish_reason
        return "function_call" if self._calls.legacy and reason == "tool_calls" else reason

    def _is_empty(self, choice: Choice) -> bool:
        """Return whether the client has been shown nothing of a choice."""
        return not (choice.text or choice.calls or (self._shows_reasoning and choice.reasoning))

    def _delta_json(self, choice: Choice, event: ChatEvent) -> dict[str, Any]:
        match event:
            case Text():
                return {"content": event.text}
            case Reasoning():
                return {"reasoning_content": event.text} if self._shows_reasoning else {}
            case _:
                return self._calls.delta_json(choice, event)


def _part(choice: Choice, change: dict[str, Any]) -> Part:
    return {"index": choice.index, "delta": change, "finish_reason": None}


def _logprobs(choice: Choice, scores: Sequence[StoredScore]) -> dict[str, Any] | None:
    if not choice.task.score_output:
        return None
    return {"content": scores_json(scores, choice.task.params.post_sampling_probs)}


async def build_chat(
    body: ChatBody, fields: dict[str, Any], use: ModelUse
) -> tuple[Generation, ChatRenderer]:
    """Return what to generate for a chat completion, and how to write its reply."""
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs set to true")
    params = await read_params(fields, use)
    conversation = await use.offload(lambda: read_conversation(body, use.served, use.media))
    generation = await chat_generation(conversation, params, use)
    if body.logprobs:
        scoring = replace(generation.params, n_probs=body.top_logprobs or params.n_probs)
        generation = replace(generation, params=scoring, score_output=True)
    return generation, ChatRenderer(body, use.served)


async def chat_completions(call: Call) -> web.StreamResponse:
    """The assistant's next message, in OpenAI's dialect."""
    body = await call.body(ChatBody)

    async def answer() -> web.StreamResponse:
        await call.admit(body, Purpose.COMPLETION)
        generation, renderer = await build_chat(body, call.data, call.use)
        with control.allow_control(call, body, generation, renderer.id):
            return await respond(call, body, generation, renderer)

    return await run_resumable(call, body, answer, as_openai_chat)


async def _read_chat(call: Call) -> tuple[ChatBody, Conversation]:
    body = await call.body(ChatBody)
    served = await call.load_model(body.model, Purpose.COMPLETION)
    return body, await call.run_body_work(lambda: read_conversation(body, served, call.use.media))


async def apply_template(call: Call) -> web.Response:
    """The prompt that a chat request would be given."""
    _, conversation = await _read_chat(call)
    turn = await render_turn(conversation, call.use)
    return reply({"prompt": call.use.media.with_public_markers(turn.text)})


async def input_tokens(call: Call) -> web.Response:
    """How many tokens that prompt has."""
    body, conversation = await _read_chat(call)
    n_tokens = await count_input_tokens(conversation, body, call.data, call.use)
    return reply({"object": "response.input_tokens", "input_tokens": n_tokens})


ROUTES = (
    Route(
        "POST",
        ("/v1/chat/completions", "/chat/completions"),
        chat_completions,
        (ChatBody, ParamFields),
        error_shape=as_openai_chat,
    ),
    *control.ROUTES,
    Route("POST", ("/apply-template",), apply_template, (ChatBody,)),
    Route(
        "POST",
        ("/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"),
        input_tokens,
        (ChatBody,),
    ),
)
