"""Encodes messages as frames, and decodes them.

A frame is a version byte and a msgpack array: the dataclass's tag, then its fields by position.
Decoding follows the type annotations, so a frame yields the declared types or is refused.

A class may gain fields at its end, with defaults: a reader fills in those that a frame lacks, and
ignores those that it does not know. A new class takes a new tag, and is sent only to a peer whose
`Hello` names its `Feature`.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgpack

from protocol import messages, results, tasks
from protocol.messages import ToGateway, ToWorker
from protocol.results import Partial

VERSION = 2  # the first byte of every frame; only a change that old readers would misread raises it

_TAGS: dict[type, int] = {  # a number is never changed, or used again
    messages.Hello: 0,
    messages.Step: 1,
    messages.Heartbeat: 2,
    messages.TaskList: 3,
    messages.UnknownWorker: 4,
    messages.Refusal: 5,
    tasks.Completion: 6,
    tasks.Embedding: 7,
    tasks.Rerank: 8,
    tasks.SlotSave: 9,
    tasks.SlotRestore: 10,
    tasks.SlotErase: 11,
    tasks.Tokenize: 12,
    tasks.Detokenize: 13,
    tasks.CheckGrammar: 14,
    tasks.Cancel: 15,
    results.Progress: 16,
    results.PromptScores: 17,
    results.Partial: 18,
    results.Final: 19,
    results.Preempted: 20,
    results.Cancelled: 21,
    results.Failure: 22,
    results.Embedded: 23,
    results.Ranked: 24,
    results.SlotSaved: 25,
    results.SlotRestored: 26,
    results.SlotErased: 27,
    results.Tokenized: 28,
    results.Detokenized: 29,
    results.GrammarChecked: 30,
    messages.SetStreamInterval: 31,
    messages.Drain: 32,
    messages.Draining: 33,
    tasks.CacheErase: 34,
    tasks.InspectMedia: 35,
    results.MediaInspected: 36,
    tasks.LearnReplies: 37,
    tasks.ForgetReplies: 38,
    tasks.EndReasoning: 39,
}

T = TypeVar("T")
_Reader = Callable[[Any], Any]


class BadFrame(ValueError):
    """A frame is malformed, or holds another type than the one expected."""


class WrongVersion(BadFrame):
    """A frame comes from a peer that speaks another version of the protocol."""


def encode(message: object) -> bytes:
    return bytes([VERSION]) + msgpack.packb(message, default=_to_array)


def decode(kind: type[T], frame: bytes) -> T:
    """Decode a frame as `kind`, which may be a union of tagged classes, or raise BadFrame."""
    if frame and frame[0] != VERSION:
        raise WrongVersion(f"protocol version {frame[0]} where this side speaks {VERSION}")
    try:
        return cast(T, _reader(cast(Any, kind))(msgpack.unpackb(frame[1:], use_list=False)))
    except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
        raise BadFrame(f"malformed frame: {type(error).__name__}: {str(error)[:100]}") from None


def decode_to_gateway(frame: bytes) -> ToGateway:
    return decode(cast(type[ToGateway], ToGateway), frame)


def decode_to_worker(frame: bytes) -> ToWorker:
    return decode(cast(type[ToWorker], ToWorker), frame)


@cache
def _layout(kind: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Return a class's tag as a tuple, which is empty if it has none, and its field names."""
    tag = (_TAGS[kind],) if kind in _TAGS else ()
    return tag, tuple(field.name for field in fields(kind))


def _to_array(value: Any) -> list[Any]:
    tag, names = _layout(value.__class__)
    return [*tag, *[getattr(value, name) for name in names]]


@cache
def _reader(hint: Any) -> _Reader:
    """Build the function that checks an unpacked value, and converts it to the type `hint`."""
    if get_origin(hint) in (UnionType, Union):
        return _union_reader(get_args(hint))
    if get_origin(hint) is tuple:
        return _tuple_reader(get_args(hint))
    if is_dataclass(hint):
        return _dataclass_reader(hint)
    if issubclass(hint, Enum):
        return cast(_Reader, hint)
    return lambda value: _check_type(hint, value)


def _check_type(kind: type, value: Any) -> Any:
    if type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)
    raise TypeError(f"{type(value).__name__} in place of {kind.__name__}")


def _union_reader(members: tuple[Any, ...]) -> _Reader:
    if all(member in _TAGS for member in members):
        by_tag = {_TAGS[member]: _reader(member) for member in members}
        return lambda value: by_tag[value[0]](value)
    by_type = {member: _reader(member) for member in members}
    return lambda value: by_type.get(type(value), by_type[members[0]])(value)


def _tuple_reader(items: tuple[Any, ...]) -> _Reader:
    if items[-1] is Ellipsis:
        return _sequence_reader(items[0])
    readers = [_reader(item) for item in items]
    return lambda values: tuple(
        read(value) for read, value in zip(readers, _check_type(tuple, values), strict=True)
    )


def _sequence_reader(item: Any) -> _Reader:
    read_item = _reader(item)
    plain = _plain_types(item)

    def read(values: Any) -> Any:
        if plain.issuperset(map(type, _check_type(tuple, values))):
            return values
        return tuple(map(read_item, values))

    return read


def _dataclass_reader(kind: Any) -> _Reader:
    tag, names = _layout(kind)
    hints = get_type_hints(kind)
    columns = [(name, _plain_types(hints[name]), _reader(hints[name])) for name in names]

    def read(values: Any) -> Any:
        if type(values) is not tuple or values[: len(tag)] != tag:
            raise TypeError(f"something else in place of {kind.__name__}")
        return kind(
            **{
                name: value if type(value) in plain else convert(value)
                for (name, plain, convert), value in zip(columns, values[len(tag) :], strict=False)
            }
        )

    return _partial_reader(read) if kind is Partial else read


def _plain_types(hint: Any) -> set[Any]:
    """Return those of a hint's types that msgpack unpacks with no need for conversion."""
    members = get_args(hint) if get_origin(hint) is UnionType else (hint,)
    return {int, float, bool, str, bytes, NoneType}.intersection(members)


def _partial_reader(general: _Reader) -> _Reader:
    """Add a fast path for a `Partial` with no scores, since one arrives for every token."""
    partial_tag = _TAGS[Partial]

    def read(values: Any) -> Any:
        if len(values) == 6:
            tag, id, tokens, text, scores, mu = values
            has_right_types = type(id) is int and type(tokens) is bytes and type(text) is str
            if has_right_types and scores == () and mu is None and tag == partial_tag:
                return Partial(id, tokens, text)
        return general(values)

    return read
