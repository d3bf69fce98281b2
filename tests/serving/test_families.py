"""Templates with a syntax of their own, through the real processes."""

import json

import pytest

from scripts.native import llama_cpp_tree
from tests.gateway.routes.thinker import TERSE
from tests.server import Server, user

CHAT = "/v1/chat/completions"
SHAPE = {"properties": {"n": {"const": 2}, "to": {"const": "fig"}}, "required": ["to", "n"]}
TOOLS = [{"type": "function", "function": {"name": "pick", "parameters": SHAPE}}]
HISTORY = [
    {"role": "assistant", "content": "Hello", "reasoning_content": "Be kind."},
    user("Pick"),
    user("Now"),
]


@pytest.mark.parametrize(
    ("template", "flags"), [("Kimi-K3", ()), ("Cohere2MoE", ("--no-reasoning-preserve",))]
)
def test_a_thought_and_a_call_in_the_template_s_syntax(tiny_path, template, flags):
    path = llama_cpp_tree() / "models" / "templates" / f"{template}.jinja"
    budget = ("--reasoning-budget", 2, "--reasoning-budget-message", " Enough.")
    with Server("-m", tiny_path, "-c", 8192, "--chat-template-file", path, *budget, *flags) as s:
        assert s.get("/props").ok["chat_template_caps"]["supports_tool_calls"]
        prompt = s.post("/apply-template", messages=HISTORY, tools=TOOLS).ok["prompt"]
        assert ("Be kind." in prompt) == (not flags) and "<tool_call>" not in prompt
        fields = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 600}
        reply = s.post(CHAT, messages=HISTORY, tools=TOOLS, **fields | TERSE)
        message = reply.ok["choices"][0]["message"]
        [call] = message["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"n": 2, "to": "fig"}
        assert message["reasoning_content"].endswith(" Enough.") and not message["content"]
