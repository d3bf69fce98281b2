"""The body of a Responses request, and how it is read into a `Conversation`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from gateway.chat.conversation import Conversation, Message
from gateway.generation.catalog import ServedModel
from gateway.generation.conversation import block_reasoning_format, make_conversation, merge_turns
from gateway.generation.formats import ResponseFormat
from gateway.generation.media import RequestMedia
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.routes.blocks import OneReplyBody
from gateway.routes.history.messages import as_messages
from gateway.routes.history.part import HistoryPart
from gateway.routes.history.sent import SentMessage
from gateway.routes.openai.responses.items import NO_STATE, read_item
from gateway.routes.openai.responses.tools import Chosen, ResponseTool, Toolbox

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")


class InputItem(Body, extra="allow"):
    """One item of `input`. `read_item` reads its other members."""

    type: str = "message"
    tools: list[ResponseTool] | dict[str, Any] = Field(default_factory=list)


class TextConfig(Body):
    """A request's `text`."""

    format: ResponseFormat = ResponseFormat(type="text", schema=None)


class ReasoningConfig(Body):
    """A request's `reasoning`."""

    effort: str | None = None


class ResponsesBody(OneReplyBody):
    """The body of /v1/responses."""

    input: str | list[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[ResponseTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Chosen = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    reasoning_budget: int | None = Field(None, ge=-1)
    chat_template_kwargs: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = []
    top_logprobs: int = 0
    previous_response_id: str = ""
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    @property
    def input_items(self) -> list[InputItem]:
        return [] if isinstance(self.input, str) else self.input

    @property
    def effort(self) -> str | None:
        """The last reasoning effort that the history sets, or else the request's."""
        for item in reversed(self.input_items):
            match item.type, item.model_extra:
                case "configuration_update", {"reasoning": {"effort": str(effort)}}:
                    return effort
        return self.reasoning.effort

    def toolbox(self) -> Toolbox:
        added = {
            f"input[{index}].tools": item.tools
            for index, item in enumerate(self.input_items)
            if item.type in ("additional_tools", "tool_search_output")
            and isinstance(item.tools, list)
        }
        return Toolbox(self.tools, added.items())


def read_conversation(
    body: ResponsesBody, toolbox: Toolbox, served: ServedModel, media: RequestMedia
) -> Conversation:
    for field in _STATEFUL:
        if getattr(body, field):
            raise invalid(field, f"it is not supported: {NO_STATE}")
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        field = "top_logprobs" if body.top_logprobs else "include"
        raise invalid(field, "log-probabilities are not supported here; use /v1/chat/completions")
    tools, choice = toolbox.read_tools(body.tool_choice)
    no_effort = body.effort == "none"
    return make_conversation(
        served,
        messages=read_history(body, media),
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        **body.resolve_constraint(served, *body.text.format.constraints("text.format"))._asdict(),
        template_kwargs=body.chat_template_kwargs,
        reasoning_format=block_reasoning_format(served),
        thinking=False if no_effort else None,
        reasoning_effort=None if no_effort else body.effort,
        reasoning_budget=body.reasoning_budget,
    )


def read_history(body: ResponsesBody, media: RequestMedia | None = None) -> tuple[Message, ...]:
    return merge_turns(as_messages(_sent_messages(body), "\n", media))


def _sent_messages(body: ResponsesBody) -> Iterator[SentMessage]:
    if body.instructions:
        yield SentMessage("system", [body.instructions])
    if isinstance(body.input, str):
        yield SentMessage("user", [body.input])
    elif len(body.input) > limits.MESSAGES:
        raise invalid("input", f"the limit is {limits.MESSAGES} items")
    else:
        for index, item in enumerate(body.input):
            yield from read_item(
                HistoryPart(item.model_dump(exclude_unset=True), f"input[{index}]")
            )
