from dataclasses import fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import get_args, get_origin, get_type_hints

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.codec import (
    VERSION,
    BadFrame,
    WrongVersion,
    decode_to_gateway,
    decode_to_worker,
    encode,
)
from protocol.messages import Step, TaskList, ToGateway, ToWorker
from protocol.results import Partial
from protocol.tasks import Cancel
from protocol.tokens import common_prefix, pack, unpack

PLAIN = {
    int: st.integers(-(2**63), 2**63 - 1),
    float: st.floats(allow_nan=False),
    str: st.text(max_size=8),
    bytes: st.binary(max_size=8),
    bool: st.booleans(),
    NoneType: st.none(),
}
PACKABLE = st.recursive(
    st.one_of(*PLAIN.values(), st.integers(0, 30)), lambda inner: st.lists(inner, max_size=6)
)
TOKENS = st.lists(st.integers(0, 3), max_size=12)


def values_of(hint):
    members = get_args(hint)
    if get_origin(hint) is UnionType:
        return st.one_of(*map(values_of, members))
    if get_origin(hint) is tuple and members[-1] is Ellipsis:
        return st.lists(values_of(members[0]), max_size=3).map(tuple)
    if get_origin(hint) is tuple:
        return st.tuples(*map(values_of, members))
    if is_dataclass(hint):
        hints = get_type_hints(hint)
        return st.builds(
            hint, **{field.name: values_of(hints[field.name]) for field in fields(hint)}
        )
    return st.sampled_from(hint) if issubclass(hint, Enum) else PLAIN[hint]


@given(values_of(ToGateway))
def test_whatever_a_worker_sends_arrives_equal_and_with_its_types(message):
    assert repr(decode_to_gateway(encode(message))) == repr(message)


@given(values_of(ToWorker))
def test_whatever_the_gateway_sends_arrives_equal_and_with_its_types(message):
    assert repr(decode_to_worker(encode(message))) == repr(message)


def decodes_or_is_refused(frame):
    try:
        assert isinstance(decode_to_gateway(frame), ToGateway)
    except BadFrame as error:
        assert str(error)


@given(st.binary(max_size=40) | PACKABLE.map(msgpack.packb))
def test_noise_is_refused_as_a_bad_frame(noise):
    decodes_or_is_refused(bytes([VERSION]) + noise)


@given(values_of(ToGateway), st.data())
def test_a_damaged_frame_is_refused_or_still_well_typed(message, data):
    frame = bytearray(encode(message))
    frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    decodes_or_is_refused(bytes(frame[: data.draw(st.integers(0, len(frame)))]))
    decodes_or_is_refused(bytes(frame))


@pytest.mark.parametrize(
    "frame",
    [b"", encode(TaskList(())), encode(Step((Cancel(1),))), encode(Step((Partial("7", b"", ""),)))],
    ids=["empty", "wrong direction", "a task for a result", "wrong field type"],
)
def test_a_frame_of_the_wrong_shape_is_refused(frame):
    with pytest.raises(BadFrame):
        decode_to_gateway(frame)


def test_another_version_is_named():
    with pytest.raises(WrongVersion, match=f"version 99 where this side speaks {VERSION}"):
        decode_to_gateway(b"\x63" + encode(Step(()))[1:])


@given(TOKENS, TOKENS)
def test_the_common_prefix_is_the_longest_one(first, second):
    n = common_prefix(pack(first), pack(second))
    assert unpack(pack(first))[:n] == second[:n]
    assert n == min(len(first), len(second)) or first[n] != second[n]
