"""The templates whose formats are supported, and the calls that are tried on each."""

import json
from itertools import takewhile
from typing import Any

from gateway.chat.conversation import Message, Tool, ToolCall
from tests.gateway.chat.models import ENDINGS, Model

FAMILIES = {
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen-QwQ-32B": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen-xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama-3",
    "meta-llama-Llama-3.3-70B-Instruct": "llama-3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-3.2",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek-r1",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-v3.2",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "GLM-4.6": "glm",
    "GLM-4.7-Flash": "glm",
    "google-gemma-4-31B-it": "gemma-4",
    "openai-gpt-oss-120b": "harmony",
    "google-gemma-2-2b-it": "generic",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "generic",
    "chatml": "generic",
}
ONE_OF_EACH = list({format: template for template, format in FAMILIES.items()}.values())

USER = Message("user", "Hello")
PING = Tool("ping", "Checks the line")
# Its name continues the other's, and its properties are in the order that Gemma sorts them into.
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


def asking(*calls: Call, content: str = "") -> Message:
    made = (ToolCall(f"call_{n}", name, json.dumps(given)) for n, (name, given) in enumerate(calls))
    return Message("assistant", content, tool_calls=tuple(made))


def ending(model: Model, *calls: Call, tools: tuple[Tool, ...] = TOOLS) -> str:
    """What the template writes for these calls, from the assistant's cue to the end of its turn."""
    settings: dict[str, Any] = {"tools": tools, "thinking": False}
    cue = model.turn(USER, add_generation_prompt=False, **settings).text
    whole = model.turn(USER, asking(*calls), add_generation_prompt=False, **settings).text
    prompt = model.turn(USER, **settings).text
    written = whole[len(_shared(cue, whole)) :]
    if "</think>" in written:  # an empty thought, which the prompt has closed already
        written = written.partition("</think>")[2]
    else:
        shared = _shared(prompt, whole)
        written = whole[len(shared.removesuffix("<t").removesuffix("<|").removesuffix("<")) :]
    for end in ("<|end_of_text|>", *ENDINGS):
        written = written.partition(end)[0]
    return written.strip()


def _shared(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(character for character, _ in pairs)


def decoded(calls: list[tuple[str, str]]) -> list[Call]:
    return [(name, json.loads(arguments)) for name, arguments in calls]
