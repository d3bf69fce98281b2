"""The variables that a template gets beside the messages.

Model families have different names for one setting, so each setting is given under all of them.
"""

import json
import re
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

from gateway.chat.conversation import Conversation
from gateway.chat.errors import ChatError
from gateway.chat.reasoning import EFFORTS
from gateway.chat.schema import check_depth
from protocol.model import VocabularyInfo

Variables = dict[str, Any]

_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
_EFFORT = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_KEEPS_REASONING = ("preserve_thinking", "preserved_thinking", "keep_past_thinking")
_DROPS_REASONING = ("clear_thinking", "drop_thinking", "truncate_history_thinking")
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


def defaults(vocabulary: VocabularyInfo) -> Variables:
    today = datetime.now()
    return {
        "bos_token": vocabulary.bos_text,
        "eos_token": vocabulary.eos_text,
        "add_generation_prompt": True,
        "enable_thinking": True,  # some templates read unset as off
        "tools": None,
        "documents": None,
        "date_string": f"{today:%d %b %Y}",
        "datetime": f"{today:%b %d %Y}",
    }


def wants_functions(source: str) -> bool:
    """Return whether the template takes its tools as JSON in `functions`, like FireFunction's."""
    words = set(re.findall(r"\w+", source))
    return "functions" in words and "tools" not in words


def functions(tools: list[Any] | None) -> Variables:
    listed = [tool["function"] for tool in tools or ()]
    return {"functions": json.dumps(listed, ensure_ascii=False, indent=2)}


def effort(level: Any) -> Variables:
    return dict.fromkeys(_EFFORT, level)


def past_reasoning(kept: bool) -> Variables:
    return (
        dict.fromkeys(("preserve_reasoning", *_KEEPS_REASONING), kept)
        | dict.fromkeys(_DROPS_REASONING, not kept)
        | {"think_render_option": "all" if kept else "lastthink"}
    )


def request_settings(
    conversation: Conversation, accepts_effort: Callable[[Any], bool]
) -> Variables:
    """Return the variables that the request sets. Its `template_kwargs` override the others.

    `accepts_effort` tells whether the template takes a reasoning effort.
    """
    kwargs = dict(conversation.template_kwargs)
    check_depth(kwargs, "chat_template_kwargs")
    if reserved := [name for name in _RESERVED if name in kwargs]:
        raise ChatError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
    settings = past_reasoning(bool(kwargs.get("preserve_reasoning", conversation.keep_reasoning)))
    thinking = False if conversation.reasoning_budget == 0 else conversation.thinking
    if (given := kwargs.pop("enable_thinking", None)) is not None:
        thinking = _SWITCHES.get(str(given).lower(), given)
    if thinking is not None:
        settings |= {"enable_thinking": thinking, "thinking": thinking}
    if level := kwargs.pop("reasoning_effort", conversation.reasoning_effort):
        taken = next(filter(accepts_effort, _efforts_by_distance(level)), None)
        if taken is not None:
            settings |= effort(taken)
    return settings | kwargs


def tool_format_settings(settings: Variables) -> tuple[tuple[str, str], ...]:
    """Return the settings that may choose a call syntax, like K2-Horizon's `tool_call_format`."""
    words = ((name, value) for name, value in settings.items() if isinstance(value, str))
    return tuple((name, value) for name, value in words if "tool" in name and len(value) < 40)


def _efforts_by_distance(level: Any) -> Collection[Any]:
    """Return `level`, and then the other efforts by their distance from it, the higher first."""
    if level not in EFFORTS:
        return [level]
    wanted = EFFORTS.index(level) + 0.1
    return sorted(EFFORTS, key=lambda other: abs(EFFORTS.index(other) - wanted))
