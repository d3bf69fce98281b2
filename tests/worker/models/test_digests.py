"""A digest covers every byte of a file, and is computed once."""

import os
from unittest.mock import patch

import pytest

from protocol.launch.spec import HeldFile
from worker.models import digests
from worker.models.digests import digest_of
from worker.models.errors import ModelError
from worker.models.overwriting import FileWatch

pytestmark = pytest.mark.usefixtures("cache")
SIZE = 2**25 + 5  # two chunks and a little


@pytest.fixture
def sparse(tmp_path):
    with (path := tmp_path / "sparse").open("wb") as file:
        file.truncate(SIZE)
    return path


@pytest.mark.parametrize("place", [0, 2**24 + 12_345, SIZE - 1])
def test_any_changed_byte_changes_it_though_the_times_are_put_back(sparse, place):
    before, status = digest_of([sparse]), sparse.stat()
    with sparse.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", place)
    os.utime(sparse, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest_of([sparse]) != before


def test_it_depends_on_the_bytes_alone_and_stays_as_version_1_computed_it(sparse, tmp_path):
    (dense := tmp_path / "dense").write_bytes(bytes(SIZE))
    wanted = "472c1fa6d8d7b2ece1f0f6efbc2fba80d908a6902a20653dc7c7d96c2af29600"
    assert digest_of([dense]) == digest_of([sparse]) == wanted


def test_a_second_look_reads_the_note_and_not_the_file(sparse, cache):
    first = digest_of([sparse])
    with patch.object(digests, "_hash_file", side_effect=AssertionError):
        assert digest_of([sparse]) == first
    [note] = (path for path in cache.glob("digests-1/*") if not path.suffix)
    note.write_text("torn")
    assert digest_of([sparse]) == first


def test_a_watch_passes_renames_and_links_and_stops_at_a_write(sparse):
    with sparse.open("r+b") as file:
        watch = FileWatch([HeldFile(str(sparse), (file.fileno(),), "", "")])
        sparse.chmod(0o400)
        watch.check()
        sparse.with_name("link").hardlink_to(sparse)
        watch.check()
        sparse.rename(sparse.with_name("moved")).unlink()
        watch.check()
        os.pwrite(file.fileno(), b"x", SIZE)
        with pytest.raises(ModelError, match="sparse was overwritten in place"):
            watch.check()
