"""The body of a chat completion, and how it is read into a `Conversation`."""

from typing import Any

from pydantic import AliasChoices, Field

from gateway.chat.conversation import Conversation, ReasoningFormat
from gateway.generation.catalog import ServedModel
from gateway.generation.conversation import make_conversation
from gateway.generation.media import RequestMedia
from gateway.http import limits
from gateway.http.errors import invalid
from gateway.routes.openai.chunks import OpenAiBody
from gateway.routes.openai.history import ChatMessage, read_history
from gateway.routes.openai.tools import ToolFields
from protocol.params import MAX_PROBS


class ChatBody(OpenAiBody, ToolFields):
    """The body of /v1/chat/completions."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_PROBS)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    reasoning_format: ReasoningFormat | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices(
            "reasoning_budget",
            "reasoning_budget_tokens",
            "thinking_budget_tokens",
            "thinking_token_budget",
        ),
    )
    reasoning_budget_message: str | None = Field(None, max_length=4096)
    reasoning_control: bool = Field(False, description="allows /v1/chat/completions/control")
    modalities: list[str] = Field(default_factory=list)
    # vLLM's and SGLang's.
    documents: list[Any] = Field(default_factory=list, max_length=limits.INPUTS)
    include_reasoning: bool = True
    separate_reasoning: bool = True
    thinking: Any = None
    echo: bool = False
    best_of: int = 1

    @property
    def thinks(self) -> bool | None:
        """Whether the request turns reasoning on or off. None leaves that to the server."""
        if self.reasoning_effort == "none":
            return False
        match self.thinking:
            case {"type": "enabled" | "disabled" as kind}:
                return bool(kind == "enabled")
        return None


def read_conversation(body: ChatBody, served: ServedModel, media: RequestMedia) -> Conversation:
    if other := [kind for kind in body.modalities if kind != "text"]:
        raise invalid(
            "modalities", f"{other[0][:40]} output is not supported; this server writes only text"
        )
    if body.echo:
        raise invalid("echo", "it is not supported in a chat; use /v1/completions")
    if body.best_of > body.n:
        raise invalid("best_of", "it is not supported above n; ask for n choices with logprobs")
    if body.documents and "documents" not in served.chat.source:
        raise invalid("documents", "this model's template has no place for them; use a message")
    documents = {"documents": body.documents} if body.documents else {}
    tools, choice = body.read_tools()
    no_effort = body.reasoning_effort == "none"
    return make_conversation(
        served,
        messages=read_history(body.messages, media),
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls and not body.functions,
        **body.constraint(served)._asdict(),
        template_kwargs=documents | body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        prefill=body.continue_final_message,
        reasoning_format=body.reasoning_format if body.separate_reasoning else "none",
        thinking=body.thinks,
        reasoning_effort=None if no_effort else body.reasoning_effort,
        reasoning_budget=body.reasoning_budget,
        reasoning_budget_message=body.reasoning_budget_message,
    )
