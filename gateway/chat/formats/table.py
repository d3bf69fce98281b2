"""The formats that cannot be derived from a template. Add a new one here.

Each is recognized by its signature: strings that all occur in the template's source.
"""

from collections.abc import Collection, Iterable

from gateway.chat.arguments.json_object import JsonArguments
from gateway.chat.arguments.nested import PREFIX, NestedArguments
from gateway.chat.arguments.python import PythonArguments
from gateway.chat.arguments.tagged import TaggedArguments
from gateway.chat.formats.format import CallSyntax, Format, Sections
from gateway.chat.parameters import TYPES
from gateway.chat.pattern import Placeholder, maybe, one_of
from gateway.chat.reasoning import ReasoningTags

_NAME = Placeholder.NAME
_ID = Placeholder.ID
_INDEX = Placeholder.INDEX
_JSON = JsonArguments()
_NAMED = ('{"name": "', _NAME, '", "arguments": ')


def _harmony(name: str, gap: str) -> Format:
    """Return gpt-oss's format. `gap` is what the tokenizer puts after each special token."""
    analysis, commentary, final = (
        f"<|channel|>{gap}{channel}" for channel in ("analysis", "commentary", "final")
    )
    message = f"<|message|>{gap}"
    start = f"<|start|>{gap}assistant"
    stray = (commentary, maybe(" to=assistant"))
    content_type = one_of((" <|constrain|> ", _ID), (Placeholder.SPACE, _ID), ())
    channel = one_of((commentary,), (analysis,))
    recipient = (" to=functions.", _NAME)
    return Format(
        name,
        CallSyntax(
            opener="",
            head=(one_of((*recipient, channel), (channel, *recipient)), content_type, message),
            arguments=_JSON,
            separator=f"<|end|>{start}",
        ),
        ReasoningTags("<|channel|>analysis<|message|>", "<|end|>"),
        Sections(
            "<|channel|>final<|message|>",
            "<|end|>",
            separator=start,
            text_header=(
                one_of((final, content_type), (*stray, final, content_type), (commentary,)),
                message,
            ),
            thought_header=(one_of((analysis,), (*stray, analysis)), message),
        ),
    )


_MUSE = Format(
    "muse",
    CallSyntax(
        opener="",
        head=(" to=", _NAME, '<|message|><atem:function_calls>\n<atem:invoke name="', _NAME, '">'),
        arguments=TaggedArguments(
            '<atem:parameter name="', '">', "</atem:parameter>", "</atem:invoke>"
        ),
        tail=("\n</atem:function_calls>",),
        separator="<|eom|><|start|>assistant",
        text_after=True,
    ),
    ReasoningTags(" to=self<|message|>", "<|eom|>"),
    Sections(
        " to=user<|message|>",
        "<|eom|>",
        separator="<|start|>assistant",
        text_header=(one_of((" to=user",), (" to=commentary",), ()), "<|message|>"),
    ),
)
_INKLING = Format(
    "inkling",
    CallSyntax(
        opener="",
        head=(maybe(_NAME), '<|content_invoke_tool_json|>{ "name": "', _NAME, '", "args": '),
        arguments=_JSON,
        tail=("}<|end_message|>",),
        separator="<|message_model|>",
    ),
    ReasoningTags("<|content_thinking|>", "<|end_message|>"),
    Sections("<|content_text|>", "<|end_message|>", separator="<|message_model|>"),
)
_SOLAR = Format(
    "solar",
    CallSyntax(
        opener="<|tool_calls|>",
        head=("<|tool_call:begin|>", _ID, "<|tool_call:name|>", _NAME, "<|tool_call:args|>"),
        arguments=_JSON,
        tail=("<|tool_call:end|>",),
        one_opener=True,
    ),
    ReasoningTags("<|think|>", "<|end|>"),
    Sections("<|content|>", "<|end|>", separator="<|begin|>assistant"),
)
_KIMI_K3 = Format(
    "kimi-k3",
    CallSyntax(
        opener="<|open|>tools<|sep|>",
        head=('<|open|>call tool="', _NAME, '" index="', _INDEX, '"<|sep|>'),
        arguments=TaggedArguments(
            '<|open|>argument key="',
            '"',
            "<|close|>argument<|sep|>",
            "<|close|>call<|sep|>",
            before_string=' type="string"<|sep|>',
            before_others=tuple(f' type="{name}"<|sep|>' for name in sorted(TYPES - {"string"})),
        ),
        closer="<|close|>tools<|sep|>",
    ),
    ReasoningTags("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    Sections("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    trailer="<|close|>message<|sep|>",
)
_KIMI_K2 = Format(
    "kimi-k2",
    CallSyntax(
        opener="<|tool_calls_section_begin|>",
        head=("<|tool_call_begin|>functions.", _NAME, ":", _INDEX, "<|tool_call_argument_begin|>"),
        arguments=_JSON,
        tail=("<|tool_call_end|>",),
        closer="<|tool_calls_section_end|>",
    ),
    named_ids=True,
)
_MINIMAX_M3 = Format(
    "minimax-m3",
    CallSyntax(
        opener=f"{PREFIX}<tool_call>",
        head=(f'\n{PREFIX}<invoke name="', _NAME, '">'),
        arguments=NestedArguments(),
        closer=f"\n{PREFIX}</tool_call>",
    ),
)
_FUNCTIONARY = Format(
    "functionary-3.2",
    CallSyntax(opener="", head=(maybe(">>>"), _NAME, "\n"), arguments=_JSON),
    sections=Sections("all\n", text_header=("all", Placeholder.LINE_BREAK)),
)
_LLAMA_3 = Format(
    "llama-3",
    CallSyntax(
        opener="",
        head=(
            maybe("<|python_tag|>"),
            "{",
            maybe('"type": "function", '),
            '"name": "',
            _NAME,
            '", "parameters": ',
        ),
        arguments=_JSON,
        tail=("}",),
    ),
)
_DEEPSEEK_R1 = Format(
    "deepseek-r1",
    CallSyntax(
        opener="<｜tool▁calls▁begin｜>",
        head=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", _NAME, "\n```json\n"),
        arguments=_JSON,
        tail=("\n```<｜tool▁call▁end｜>",),
        separator="\n",
        closer="<｜tool▁calls▁end｜>",
    ),
)
_GRANITE_3 = Format(
    "granite-3",
    CallSyntax("<|tool_call|>", _NAMED, _JSON, ("}",), list_opener="[", separator=", ", closer="]"),
)
_LFM_2 = Format(
    "lfm-2",
    CallSyntax(
        opener="<|tool_call_start|>",
        list_opener="[",
        head=(_NAME,),
        arguments=PythonArguments(),
        separator=", ",
        closer="]<|tool_call_end|>",
        text_after=True,
    ),
)

# For a template with no format of its own. The system message teaches it.
GENERIC = Format(
    "generic",
    CallSyntax("<tool_call>", ("\n", *_NAMED), _JSON, ("}\n</tool_call>",), separator="\n"),
)

_Entry = tuple[tuple[str, ...], Format]  # a signature, and its format

# A sample turn does not show all that these formats allow. The first match wins.
_BEFORE_DERIVING: tuple[_Entry, ...] = (
    (("<|channel|>", "llm-jp"), _harmony("llm-jp", gap=" ")),
    (("<|channel|>", "to=", "functions"), _harmony("harmony", gap="")),
    (("<atem:function_calls>", "<|eom|>"), _MUSE),
    (("<|content_invoke_tool_json|>",), _INKLING),
    (("<|tool_call:begin|>",), _SOLAR),
    (("<|open|>", "<|sep|>", "<|end_of_msg|>"), _KIMI_K3),
    (("<|tool_call_argument_begin|>",), _KIMI_K2),
    ((PREFIX,), _MINIMAX_M3),
    ((">>>all",), _FUNCTIONARY),
    (("<|start_header_id|>", '"parameters": ', "ipython", "Do not use variables"), _LLAMA_3),
    (("<｜tool▁sep｜>", "```json"), _DEEPSEEK_R1),
)
# These templates list tools, and leave it to the client to write past calls.
_AFTER_DERIVING: tuple[_Entry, ...] = (
    (("<|tool_call|> followed by a JSON list",), _GRANITE_3),
    (("List of tools: ", "<|im_start|>"), _LFM_2),
)
_TAGS = (
    ReasoningTags("<think>", "</think>", "\n", "\n\n"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
    ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>"),
)
_UNUSUAL_TAGS = (
    ReasoningTags("<|channel>thought", "<channel|>", "\n", recurs=True),
    ReasoningTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "\n", "\n"),
)
# The system message asks for these sections, and past turns do not show them.
_SECTIONS = {
    "[BEGIN FINAL RESPONSE]": Sections("", "[END FINAL RESPONSE]", optional=True),
    "<response></response>": Sections("<response>", "</response>", optional=True),
}
# Models write these ends of turn as text, although they have a token for them.
TEXT_ENDINGS = ("</assistant>", "<|role_end|>")


def known_format(source: str) -> Format | None:
    """Return the format to use in place of a derived one, if any."""
    return _find_entry(_BEFORE_DERIVING, source)


def fallback_format(source: str) -> Format | None:
    """Return the format of a template that lists tools but writes no calls, if it is known."""
    return _find_entry(_AFTER_DERIVING, source)


def unusual_tags(source: str) -> ReasoningTags | None:
    """Return the template's reasoning tags, if they are of those that cannot be derived."""
    return next((tags for tags in _UNUSUAL_TAGS if tags.close in source), None)


def usual_tags(source: str, token_texts: Collection[str]) -> ReasoningTags | None:
    """Return the tags that a template mentions, or else those that its vocabulary has."""
    mentioned = [tags for tags in _TAGS if tags.open in source or tags.close in source]
    known = [tags for tags in (*_TAGS, *_UNUSUAL_TAGS) if tags.close in token_texts]
    return next(iter(mentioned + known), None)


def unusual_sections(source: str) -> Sections | None:
    """Return the template's sections, if they are of those that cannot be derived."""
    return next((sections for sign, sections in _SECTIONS.items() if sign in source), None)


def _find_entry(entries: Iterable[_Entry], source: str) -> Format | None:
    return next(
        (entry for signature, entry in entries if all(s in source for s in signature)), None
    )
