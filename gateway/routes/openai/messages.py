"""OpenAI's chat request, as a conversation."""

from collections.abc import Iterable
from typing import Any, Literal

import orjson
from pydantic import AliasChoices, Field

from gateway.chat.conversation import (
    Conversation,
    Message,
    NamedTool,
    ReasoningFormat,
    Tool,
    ToolCall,
    ToolChoice,
)
from gateway.generation.catalog import Served
from gateway.generation.conversation import conversation_for
from gateway.generation.errors import text_only
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.census import check_json
from gateway.http.errors import invalid
from gateway.routes.blocks import finished_members
from gateway.routes.openai.chunks import OpenAiBody
from protocol.params import MAX_PROBS

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class ContentPart(Body):
    type: str = "text"
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: Any = None
    input_audio: Any = None

    @property
    def kind(self) -> str:
        return "image" if self.image_url else "audio" if self.input_audio else self.type


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Body):
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_call_id: str = ""
    images: list[Any] = Field(default_factory=list)  # as Ollama's clients send them
    name: str = ""


class Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(OpenAiBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: list[FunctionTool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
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
            "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
        ),
    )
    modalities: list[str] = Field(default_factory=list)
    functions: list[Any] = Field(default_factory=list)


def read_conversation(body: ChatBody, served: Served) -> Conversation:
    if other := [kind for kind in body.modalities if kind != "text"]:
        raise invalid(
            "modalities", f"{other[0][:40]} output is not supported; this server writes only text"
        )
    if body.functions:
        raise invalid("functions", "it is not supported; send tools instead")
    check_arguments(call.function.arguments for m in body.messages for call in m.tool_calls)
    asked = body.tool_choice
    choice: ToolChoice = (
        NamedTool(asked.function.name) if isinstance(asked, FunctionTool) else asked
    )
    no_effort = body.reasoning_effort == "none"
    return conversation_for(
        served,
        messages=tuple(
            _message(m, f"messages[{index}].content") for index, m in enumerate(body.messages)
        ),
        tools=tuple(
            Tool(f.name, f.description, f.parameters, f.strict)
            for f in (t.function for t in body.tools)
        ),
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        schema=body.wanted_schema(served),
        template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        prefill=body.continue_final_message,
        reasoning_format=body.reasoning_format,
        thinking=False if no_effort else None,
        reasoning_effort=None if no_effort else body.reasoning_effort,
        reasoning_budget=body.reasoning_budget,
    )


def _message(message: ChatMessage, field: str) -> Message:
    if message.images:
        raise text_only(field.replace(".content", ".images"), "image")
    if message.content is None and message.role not in ("assistant", "tool"):
        raise invalid(field, f"a {message.role} message needs it")
    return Message(
        role="system" if message.role == "developer" else message.role,
        content=content_text(message.content or "", field),
        reasoning=message.reasoning_content,
        tool_calls=tuple(
            ToolCall(c.id, c.function.name, _json_text(c.function.arguments))
            for c in message.tool_calls
        ),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def content_text(content: str | list[ContentPart], field: str) -> str:
    if isinstance(content, str):
        return content
    for index, part in enumerate(content):
        if part.kind not in _TEXT_PARTS:
            raise text_only(
                f"{field}[{index}]", part.kind[:40].removeprefix("input_").removesuffix("_url")
            )
    return "\n".join(part.text for part in content)


def check_arguments(arguments: Iterable[str | dict[str, Any]]) -> None:
    texts = (text for text in arguments if isinstance(text, str))
    check_json(texts, "the JSON in the arguments of past calls")


def _json_text(arguments: str | dict[str, Any]) -> str:
    """A call that a limit cut short stays in the history, and must not fail every later turn."""
    if isinstance(arguments, str):
        return finished_members(arguments) or arguments
    return orjson.dumps(arguments).decode()
