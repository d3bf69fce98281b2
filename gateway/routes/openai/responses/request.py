"""The body of a Responses request, and how it is read into a `Conversation`."""

from collections.abc import Iterator
from typing import Any, Literal, Self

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
from gateway.routes.openai.responses.items import read_item
from gateway.routes.openai.responses.tools import Chosen, ResponseTool, Toolbox


class InputItem(Body, extra="allow"):
    """One item of `input`. `read_item` reads its other members."""

    type: str = "message"
    tools: list[ResponseTool] | dict[str, Any] = Field(default_factory=list)


class InputItems(Body):
    """An `input` that is a list."""

    input: list[InputItem]


class ConversationId(Body):
    """A request's `conversation`, as an object."""

    id: str


class TextConfig(Body):
    """A request's `text`."""

    format: ResponseFormat = ResponseFormat(type="text", schema=None)


class ReasoningConfig(Body):
    """A request's `reasoning`."""

    effort: str | None = None


class ResponsesBody(OneReplyBody):
    """The body of /v1/responses."""

    input: str | list[InputItem] = []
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
    conversation: str | ConversationId = ""
    store: bool | None = None
    background: bool = False
    prompt: Any = None
    max_tool_calls: int | None = Field(None, gt=-(2**63), lt=2**63)  # it is only echoed
    safety_identifier: str | int | None = None
    prompt_cache_key: str | int | None = None
    _n_earlier: int = 0  # items at the start of `input`, which came from the store

    @property
    def conversation_id(self) -> str:
        return self.conversation if isinstance(self.conversation, str) else self.conversation.id

    def with_input(self, items: list[InputItem], n_earlier: int) -> Self:
        """Return a copy with other items, of which the first `n_earlier` are its history."""
        body = self.model_copy(update={"input": items})
        body._n_earlier = n_earlier
        return body

    def field_of(self, index: int) -> str:
        """Return the name of an input item in errors."""
        if index < self._n_earlier:
            return f"history[{index}]"
        return f"input[{index - self._n_earlier}]"

    def param_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the request's fields as `read_params` takes them."""
        if self.max_output_tokens is None:
            return fields
        return fields | {"n_predict": self.max_output_tokens}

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
            f"{self.field_of(index)}.tools": item.tools
            for index, item in enumerate(self.input_items)
            if item.type in ("additional_tools", "tool_search_output")
            and isinstance(item.tools, list)
        }
        return Toolbox(self.tools, added.items())


def read_conversation(
    body: ResponsesBody, toolbox: Toolbox, served: ServedModel, media: RequestMedia
) -> Conversation:
    if body.prompt:
        raise invalid("prompt", "prompt templates are not supported; send instructions and input")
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
        raise invalid("input", f"the limit is {limits.MESSAGES} items, with the stored history")
    else:
        for index, item in enumerate(body.input):
            yield from read_item(
                HistoryPart(item.model_dump(exclude_unset=True), body.field_of(index))
            )
