import hashlib
import struct

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.kv import slotfile
from worker.kv.slotfile import SlotFile

CONTENT = SlotFile("model", "layout", b"\x07\0\0\0", (("adapter", 0.5),), "salt", b"state")
# Users keep these files, so this one must open in every release.
VERSION_1 = bytes.fromhex(
    "534c4f54504f4f4c010000002c0000000000000095a56d6f64656ca66c61796f7574c404070000009192a761"
    "646170746572cb3fe0000000000000a473616c747374617465cdcb43ed0a9c36adb6f62f148cd1de407ab82e"
    "b00592ec6f362267430ea039db"
)
HEADERS = st.recursive(
    st.text(max_size=2) | st.binary(max_size=5) | st.floats() | st.none(),
    lambda inner: st.lists(inner, max_size=5),
)


def sealed(header, version=1, length=None):
    body = (
        struct.pack("<8sIQ", b"SLOTPOOL", version, len(header) if length is None else length)
        + header
    )
    return body + hashlib.sha256(body).digest()


def test_a_version_1_file_opens():
    assert slotfile.parse(VERSION_1) == CONTENT


def test_what_is_written_is_read_back_and_nothing_else_is_left(tmp_path):
    size = slotfile.write(tmp_path / "slot", CONTENT)
    [path] = tmp_path.iterdir()
    assert (slotfile.parse(path.read_bytes()), path.stat().st_size) == (CONTENT, size)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    slotfile.write(tmp_path / "slot", CONTENT)
    with pytest.raises(TypeError):
        slotfile.write(tmp_path / "slot", CONTENT._replace(state=None))
    assert [slotfile.parse(path.read_bytes()) for path in tmp_path.iterdir()] == [CONTENT]


def test_any_changed_byte_and_any_cut_is_noticed():
    for place, byte in enumerate(VERSION_1):
        for damaged in (
            VERSION_1[:place],
            VERSION_1[:place] + bytes([byte ^ 4]) + VERSION_1[place + 1 :],
        ):
            with pytest.raises(ValueError, match=r"damaged|not a slotpool|format version"):
                slotfile.parse(damaged)


def test_a_later_version_is_named():
    with pytest.raises(ValueError, match="format version 2; this release reads up to 1"):
        slotfile.parse(sealed(b"", version=2))


@given(st.binary(max_size=30) | HEADERS.map(msgpack.packb), st.none() | st.integers(0, 2**64 - 1))
def test_any_header_behind_a_right_checksum_is_read_or_refused(header, length):
    try:
        assert len(slotfile.parse(sealed(header, length=length)).tokens) % 4 == 0
    except ValueError as error:
        assert "damaged" in str(error)
