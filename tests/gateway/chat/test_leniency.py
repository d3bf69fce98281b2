"""Every real template takes the tools that clients send, and keeps the text of transformers."""

import json
from contextlib import suppress
from datetime import datetime

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.chat.template import Template
from scripts.native import llama_cpp_tree
from tests.gateway.chat.emitted import PARAMETERS
from tests.gateway.chat.models import source
from tests.server import Server

NAMES = sorted(
    path.stem
    for path in (llama_cpp_tree() / "models" / "templates").glob("*.jinja")
    if "tools" in path.read_text()
)
REFUSED_ON_PURPOSE = {("IFM-K2-Horizon", "top: null required")}


def offering(**function):
    return {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f", **function}}],
        "add_generation_prompt": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "functions": "[]",
        "datetime": "today",
        "strftime_now": datetime(2030, 1, 2).strftime,
    }


def as_in_transformers(text):
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    jinja.filters["from_json"] = json.loads
    for tag in ("endgeneration", "generation"):
        for dash in ("", "-"):
            plain = "endif" if tag.startswith("end") else "if true"
            text = text.replace(f"{{%{dash} {tag} ", f"{{%{dash} {plain} ")
    return jinja.from_string(text)


@pytest.mark.parametrize("name", NAMES)
def test_a_template_renders_real_tools_and_as_transformers_does_where_that_can(name):
    ours, theirs = Template(source(name)), as_in_transformers(source(name))
    cases = {case: offering(description="Do", parameters=p) for case, p in PARAMETERS.items()}
    cases["a tool with no description"] = offering(parameters=PARAMETERS["no description"])
    for case, variables in cases.items():
        if (name, case) in REFUSED_ON_PURPOSE:
            continue
        expected = prompt = ours.render(variables)
        with suppress(Exception):
            expected = theirs.render(variables)
        assert "Hi" in prompt, case
        assert prompt == expected, case


@pytest.mark.parametrize(
    ("name", "case", "words"),
    [
        ("openai-gpt-oss-120b", "integer enum", "it?: number, // default: 1"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "type list", "f(it: Union[str,None])"),
        ("CohereForAI-c4ai-command-r-plus-tool_use", "required no properties", "it: Dict[str, "),
        ("llama-cpp-deepseek-r1", "const", '"const": 1'),
    ],
)
def test_the_parameter_is_shown(name, case, words):
    variables = offering(description="Do", parameters=PARAMETERS[case])
    assert words in Template(source(name)).render(variables)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{{ 'a' + 1 + none + missing + true }}|{{ 1.5 + 'b' }}", "a1True|1.5b"),
        ("{{ missing.a['b'].c is defined }} {{ missing.items() | list }}", "False []"),
        ("{{ 'a' in none }} {{ 'a' not in true }} {{ 'a' in 'cat' }}", "False True True"),
        ("{{ [1, 0, 2] | select | length }} {{ [1] | map('string') | tojson }}", '2 ["1"]'),
        ("{{ none | length }} {{ true | items | list }} {{ missing | tojson }}", "0 [] null"),
        ("{% set a = {} %}{% set _ = a.update(b=[1]) %}{{ a.b.pop() }}{{ a }}", "1{'b': []}"),
    ],
)
def test_what_jinja_would_refuse(text, expected):
    assert Template(text).render({}) == expected


def test_a_change_to_a_value_lasts_for_one_prompt():
    template = Template("{% set own = [] %}{{ own.append(given.pop()) or own }}")
    variables = {"given": [1, 2]}
    assert [template.render(variables), template.render(variables)] == ["[2]", "[2]"]
    assert variables == {"given": [1, 2]}


def test_a_server_offers_a_tool_with_a_list_of_types(tiny_path):
    template = source("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    tools = offering(parameters=PARAMETERS["required type list"])["tools"]
    with Server("-m", tiny_path, "-c", 4096, "-np", 1, "--chat-template", template) as server:
        reply = server.chat(tools=tools, max_tokens=1, verbose=True).ok
    assert "f(it: Union[str,None])" in reply["__verbose"]["prompt"]
