"""The known formats. A template has the first in which it writes a sample call."""

from dataclasses import replace

from gateway.chat.arguments.gemma import GemmaArguments
from gateway.chat.arguments.plain import JsonArguments
from gateway.chat.arguments.tagged import TaggedArguments
from gateway.chat.formats.harmony import Harmony
from gateway.chat.formats.marked import Blank, Marked, Maybe
from gateway.chat.reply import Format

_NAME, _ID = Blank.NAME, Blank.ID
_JSON = JsonArguments()

_HERMES = Marked(
    "hermes",
    opener="<tool_call>",
    head=('\n{"name": "', _NAME, '", "arguments": '),
    arguments=_JSON,
    tail=("}\n</tool_call>",),
)
_DEEPSEEK_V3 = Marked(
    "deepseek-v3.1",
    opener="<｜tool▁calls▁begin｜>",
    head=("<｜tool▁call▁begin｜>", _NAME, "<｜tool▁sep｜>"),
    arguments=_JSON,
    tail=("<｜tool▁call▁end｜>",),
    closer="<｜tool▁calls▁end｜>",
)
_DSML = Marked(
    "deepseek-v3.2",
    opener="<｜DSML｜function_calls>",
    head=('\n<｜DSML｜invoke name="', _NAME, '">'),
    arguments=TaggedArguments(
        before_key='<｜DSML｜parameter name="',
        after_key='"',
        before_string=' string="true">',
        before_json=' string="false">',
        after_value="</｜DSML｜parameter>",
        end="</｜DSML｜invoke>",
    ),
    closer="\n</｜DSML｜function_calls>",
)

FORMATS: tuple[Format, ...] = (
    _HERMES,
    Marked(
        "qwen-xml",
        opener="<tool_call>",
        head=("\n<function=", _NAME, ">"),
        arguments=TaggedArguments(
            before_key="<parameter=",
            after_key=">",
            padding="\n",
            after_value="</parameter>",
            end="</function>",
        ),
        tail=("\n</tool_call>",),
    ),
    Marked(
        "glm",
        opener="<tool_call>",
        head=(_NAME,),
        arguments=TaggedArguments(
            before_key="<arg_key>",
            after_key="</arg_key>",
            before_string="\n<arg_value>",
            before_json="\n<arg_value>",
            after_value="</arg_value>",
            end="</tool_call>",
        ),
    ),
    Marked(
        "llama-3",
        follows="<|end_header_id|>",
        opener="",
        head=(
            Maybe("<|python_tag|>"),
            "{",
            Maybe('"type": "function", '),
            '"name": "',
            _NAME,
            '", "parameters": ',
        ),
        arguments=_JSON,
        tail=("}",),
    ),
    Marked(
        "mistral-nemo",
        opener="[TOOL_CALLS]",
        list_opener=" [",
        head=('{"name": "', _NAME, '", "arguments": '),
        arguments=_JSON,
        tail=(', "id": "', _ID, '"}'),
        separator=", ",
        closer="]",
        short_ids=True,
    ),
    Marked(
        "mistral-3.2",
        opener="[TOOL_CALLS]",
        head=(_NAME, "[CALL_ID]", _ID, "[ARGS]"),
        arguments=_JSON,
        short_ids=True,
    ),
    Marked("mistral", opener="[TOOL_CALLS]", head=(_NAME, "[ARGS]"), arguments=_JSON),
    replace(
        _DEEPSEEK_V3,
        name="deepseek-r1",
        head=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", _NAME, "\n```json\n"),
        tail=("\n```<｜tool▁call▁end｜>",),
    ),
    _DEEPSEEK_V3,
    _DSML,
    replace(
        _DSML, name="deepseek-v4", opener="<｜DSML｜tool_calls>", closer="\n</｜DSML｜tool_calls>"
    ),
    Marked(
        "gemma-4",
        opener="<|tool_call>",
        head=("call:", _NAME),
        arguments=GemmaArguments(),
        tail=("<tool_call|>",),
    ),
    Harmony(),
)

# For every other template. The system message teaches it, and history is rewritten in it.
GENERIC = replace(_HERMES, name="generic")
