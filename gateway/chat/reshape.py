"""Rewrite a list of messages around the features that a template lacks.

A rewrite keeps all that was said. It leaves earlier turns unchanged when later ones are added, so
that a cached prefix stays valid.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from gateway.chat.conversation import Message

# These stand in for the missing turns where a template requires alternating roles.
_USER_FILLER = Message("user", "Continue.")
_ASSISTANT_FILLER = Message("assistant", "OK.")


def add_tool_names(messages: Sequence[Message]) -> Iterator[Message]:
    """Name the tool in each result, for templates that write it. Clients give only the id."""
    names: dict[str, str] = {}
    for message in messages:
        names.update((call.id, call.name) for call in message.tool_calls)
        if message.role == "tool" and not message.name:
            message = replace(message, name=names.get(message.tool_call_id, ""))
        yield message


def sort_results(messages: Iterable[Message]) -> Iterator[Message]:
    """Sort results in the order of their calls, since most templates write no ids."""
    places: dict[str, int] = {}
    for is_result, group in groupby(messages, key=lambda message: message.role == "tool"):
        run = list(group)
        if not is_result:
            places = {call.id: place for place, call in enumerate(run[-1].tool_calls)}
        elif len(run) == len({m.tool_call_id for m in run} & places.keys()):
            run.sort(key=lambda message: places[message.tool_call_id])
        yield from run


def add_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    """Append `text` to the first system message, or insert one."""
    if messages and messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]


def merge_system_messages(messages: Sequence[Message], *, keep_first: bool) -> list[Message]:
    """Merge each system message into the message before it, or into the user's next.

    The text stays in its place: moved to the top, it would invalidate the cached prefix.
    With `keep_first`, a system message at the start keeps its role.
    """
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1] if groups else []
        awaits_user = last and last[0].role == "user" and last[-1].role == "system"
        if message.role == "system" and last and last[0].role != "assistant":
            last.append(message)
        elif message.role == "system" and (last or not keep_first):
            groups.append([Message("user"), message])
        elif message.role == "user" and awaits_user:
            last.append(message)
        else:
            groups.append([message])
    return [
        replace(group[0], content="\n\n".join(m.content for m in group if m.content))
        for group in groups
    ]


def split_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Rewrite parallel calls as a series, each followed by its result."""
    waiting: dict[str, list[Message]] = {}
    for message in messages:
        if message.role != "tool":
            yield from (asked for group in waiting.values() for asked in group)
            waiting = {}
        if len(message.tool_calls) > 1:
            for position, call in enumerate(message.tool_calls):
                base = Message("assistant") if position else message
                waiting.setdefault(call.id, []).append(replace(base, tool_calls=(call,)))
            continue
        if group := waiting.get(message.tool_call_id):
            yield group.pop(0)
        yield message
    yield from (asked for group in waiting.values() for asked in group)


def drop_past_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Drop the reasoning of the turns before the user's last message."""
    last = max((place for place, m in enumerate(messages) if m.role == "user"), default=0)
    return [*(replace(m, reasoning="") for m in messages[:last]), *messages[last:]]


def inline_results(messages: Iterable[Message], *, only_lone: bool) -> Iterator[Message]:
    """Move tool results into the next user message, since many templates require alternation.

    With `only_lone`, only the results that follow no call are moved.
    """
    results: list[str] = []
    called = False
    for message in messages:
        if message.role == "tool" and not (only_lone and called):
            results.append(f"<tool_response>\n{message.content}\n</tool_response>")
            continue
        if results and message.role == "user":
            message = replace(message, content="\n".join([*results, message.content]))
        elif results:
            yield Message("user", "\n".join(results))
        results = []
        called = message.role == "tool" or bool(message.tool_calls)
        yield message
    if results:
        yield Message("user", "\n".join(results))


def inline_calls(messages: Iterable[Message], write: Callable[[Message], str]) -> list[Message]:
    """Move each message's tool calls into its content, as `write` formats them."""
    return [
        replace(m, content="\n".join(filter(None, [m.content, write(m)])), tool_calls=())
        if m.tool_calls
        else m
        for m in messages
    ]


def merge_same_role(messages: Iterable[Message]) -> Iterator[Message]:
    """Merge neighbouring messages of one role. Tool results stay apart."""
    for role, group in groupby(messages, key=lambda message: message.role):
        parts = list(group)
        if role == "tool" or len(parts) == 1:
            yield from parts
            continue
        yield replace(
            parts[0],
            content="\n\n".join(part.content for part in parts if part.content),
            reasoning="\n\n".join(part.reasoning for part in parts if part.reasoning),
            tool_calls=tuple(call for part in parts for call in part.tool_calls),
        )


def alternate_roles(messages: Iterable[Message]) -> Iterator[Message]:
    """Insert filler turns, so that the user begins and gets text back before speaking again."""
    users_turn = True
    for message in merge_same_role(messages):
        if message.role == "user" and not users_turn:
            yield _ASSISTANT_FILLER
        elif message.role in ("assistant", "tool") and users_turn:
            yield _USER_FILLER
        if message.role != "system":
            users_turn = message.role == "assistant" and not message.tool_calls
        if message.role in ("user", "assistant") and not (message.content or message.tool_calls):
            filler = _ASSISTANT_FILLER if users_turn else _USER_FILLER
            message = replace(message, content=filler.content)
        yield message


def ensure_user_message(messages: Sequence[Message]) -> list[Message]:
    """Append a filler user message if there is none."""
    has_one = any(message.role == "user" for message in messages)
    return list(messages) if has_one else [*messages, _USER_FILLER]
