"""The frames in frames/ were written by earlier releases. They are never written again."""

from importlib import import_module
from pathlib import Path

import msgpack
import pytest

from protocol.aliases import MOVED
from protocol.codec import VERSION, BadFrame, decode, decode_to_gateway, encode
from protocol.messages import Pulse, ToGateway, ToWorker
from tests.protocol.samples import GROWN, RELEASED

FRAMES = Path(__file__).parent / "frames"


@pytest.mark.parametrize(("name", "message"), (RELEASED | GROWN).items())
def test_an_earlier_frame_still_means_what_it_did(name, message):
    assert decode(ToGateway | ToWorker, (FRAMES / f"{name}.bin").read_bytes()) == message


@pytest.mark.parametrize("name", ["orders", "stranger", "refusal"])
def test_a_worker_of_the_first_release_gets_the_very_bytes_that_it_knows(name):
    assert encode(RELEASED[name]) == (FRAMES / f"{name}.bin").read_bytes()


def test_fields_of_a_later_release_are_passed_over_and_required_ones_are_not():
    def frame(*values):
        return bytes([VERSION]) + msgpack.packb(values)

    assert decode_to_gateway(frame(2, 5, 6, [], 0, 0.0, "new", [1])) == Pulse(5, 6)
    with pytest.raises(BadFrame, match="results"):
        decode_to_gateway(frame(1))


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_a_moved_module_answers_to_its_old_name(old, new):
    assert import_module(old) is import_module(new)
    assert import_module(new).__spec__.name == new
