"""A chat request, independent of the API dialect that it came in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
ReasoningFormat = Literal["auto", "none", "deepseek", "deepseek-legacy"]


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call. `parameters` is a JSON schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False  # a keyword that cannot be enforced is refused, and not relaxed
    skipped: tuple[str, ...] = ()  # JSON pointers into `parameters` that the grammar leaves out
    has_namesake: bool = False  # another tool of its name has other parameters
    grammar: str = ""  # Lark, which a custom tool's one string must match


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the assistant made in an earlier turn."""

    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True, slots=True)
class Message:
    """One message of the history."""

    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    languages: tuple[tuple[str, str], ...] = ()  # TranslateGemma's language codes, by field


@dataclass(frozen=True, slots=True)
class NamedTool:
    """A `tool_choice` that forces a call to this tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class Expression:
    """A constraint on the answer that is no JSON schema, in llguidance's Lark syntax."""

    text: str
    description: str = field(default="", compare=False)  # for the model; it follows "only as"

    def answer(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Conversation:
    """The messages, tools and settings from which the assistant's next turn is prepared."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    schema: dict[str, Any] | bool | Expression | None = None  # what the answer must match
    strict: bool = False  # like `Tool.strict`, for `schema`
    skipped: tuple[str, ...] = ()  # like `Tool.skipped`, for `schema`
    schema_field: str = "response_format"  # the request field that gave `schema`
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    prefill: bool = True  # continue a last assistant message that has no tool calls
    reasoning_format: ReasoningFormat = "auto"
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str = ""
    reasoning_budget: int = -1  # in tokens; negative for no limit
    reasoning_budget_message: str = ""  # ends a thought that has spent its budget
    keep_reasoning: bool = True  # keep that of earlier turns, where the template can
