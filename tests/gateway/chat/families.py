"""The engine's templates, and the calls that are tried on each."""

import json
from typing import Any

from gateway.chat.conversation import Message, Tool, ToolCall
from gateway.chat.formats.compare import common_start
from scripts.native import llama_cpp_tree
from tests.gateway.chat.models import ENDINGS, Model, source

TEMPLATES = sorted(
    path.stem
    for path in (llama_cpp_tree() / "models" / "templates").glob("*.jinja")
    if not path.stem.endswith("-tts")  # those take no chat
)
FAMILIES = [name for name in TEMPLATES if "tool_call" in source(name)]
# One of each layout, and of each way of writing arguments.
ONE_OF_EACH = [
    "chatml",
    "Qwen3-Coder",
    "GLM-4.7-Flash",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "deepseek-ai-DeepSeek-V4",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "Cohere2MoE",
    "Kimi-K3",
    "LFM2.5-8B-A1B",
    "MiniMax-M3",
    "muse-spark",
    "openbmb-MiniCPM5-1B",
    "meetkai-functionary-medium-v3.2",
]
# These templates escape nothing in a string, or cannot write a null, so no reader can undo them.
LOSSY = ("LFM2.5-8B-A1B", "LFM2.5-VL", "MiniMax-M3")
LOSSLESS = [name for name in ONE_OF_EACH if name not in LOSSY]

USER = Message("user", "Hello")
PING = Tool("ping", "Checks the line")
# Its name continues the other's.
PLAN = Tool(
    "ping_plan",
    "Plans a trip",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 30},
            "fast": {"type": "boolean"},
            "mode": {"type": "string", "enum": ["rail", "road"]},
            "stay": {
                "type": "object",
                "properties": {"beds": {"type": "number"}, "name": {"type": "string"}},
                "required": ["beds"],
            },
            "tags": {"type": "array", "items": {"type": "string"}},
            "zip": {"type": "string"},
        },
        "required": ["city", "days"],
    },
)
TOOLS = (PING, PLAN)
TRIP = {
    "city": ' Zürich <b>"old"\n\ttown\\ 🦩\n',
    "days": 12,
    "fast": True,
    "mode": "rail",
    "stay": {"beds": 1.5, "name": "a}b"},
    "tags": ["x", "y,z"],
    "zip": "8001",
}

Call = tuple[str, dict[str, Any]]


def asking(*calls: Call, content: str = "", reasoning: str = "") -> Message:
    made = (ToolCall(f"call_{n}", name, json.dumps(given)) for n, (name, given) in enumerate(calls))
    return Message("assistant", content, reasoning, tuple(made))


def written(model: Model, message: Message, **settings: Any) -> str:
    """What the template writes for a message, from the assistant's cue to the end of its turn."""
    cue = model.turn(USER, **settings).text.rpartition(USER.content)[2]
    whole = model.turn(USER, message, add_generation_prompt=False, prefill=False, **settings).text
    whole = whole.rpartition(USER.content)[2]
    shared = common_start(cue, whole)
    text = whole.removeprefix(shared)
    if "</think>" in cue:  # the prompt has closed the thought already
        text = text.rpartition("</think>")[2]
    elif "<think>" in cue and "</think>" not in text:  # past turns are written without a thought
        text = f"{message.reasoning}</think>{text}"
    for end in (*ENDINGS, "\n<|end|>\n", "<|START_OF_TURN_TOKEN|>"):
        text = text.partition(end)[0]
    text = text.removeprefix("<|CHATBOT_TOKEN|>")  # Command R+ has an instruction before its cue
    return text.rstrip().removesuffix("<|message_sep|>")


def ending(model: Model, *calls: Call, tools: tuple[Tool, ...] = TOOLS) -> str:
    return written(model, asking(*calls), tools=tools, thinking=False).lstrip()


def decoded(calls: list[tuple[str, str]]) -> list[Call]:
    return [(name, json.loads(arguments)) for name, arguments in calls]
