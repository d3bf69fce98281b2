"""The frames in frames/ were written by the release that first sent them, and never again."""

from pathlib import Path

import msgpack
import pytest

from protocol.codec import VERSION, BadFrame, decode, decode_to_gateway
from protocol.messages import Heartbeat, ToGateway, ToWorker
from tests.protocol.samples import ADDED, LAST_RELEASE

FRAMES = Path(__file__).parent / "frames"


@pytest.mark.parametrize(("name", "message"), (LAST_RELEASE | ADDED).items())
def test_an_earlier_frame_still_means_what_it_did(name, message):
    assert decode(ToGateway | ToWorker, (FRAMES / f"{name}.bin").read_bytes()) == message


def test_fields_of_a_later_release_are_passed_over_and_required_ones_are_not():
    def frame(*values):
        return bytes([VERSION]) + msgpack.packb(values)

    assert decode_to_gateway(frame(2, 5, 6, [], 0, 0.0, "new", [1])) == Heartbeat(5, 6)
    with pytest.raises(BadFrame, match="results"):
        decode_to_gateway(frame(1))
