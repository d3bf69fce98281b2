"""The hub's cache stays right for the other programs that use it."""

from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from tests.worker.models.standin import TOKEN
from worker.models import downloads
from worker.models.errors import ModelError
from worker.models.resolve import resolve

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def repo(hub):
    return Path(constants.HF_HUB_CACHE, "models--me--gguf")


def test_a_download_has_its_ref_so_that_others_find_it_and_do_not_prune_it(repo):
    path = resolve(repo="me/gguf")
    assert Path(hf_hub_download("me/gguf", path.name, local_files_only=True)) == path
    [cached] = scan_cache_dir(repo.parent).repos
    assert [revision.refs for revision in cached.revisions] == [{"main"}]


def test_a_download_sweeps_the_partial_files_that_no_process_is_writing(repo):
    (repo / "blobs").mkdir(parents=True)
    (locks := repo.parent / ".locks" / repo.name).mkdir(parents=True)
    for name in ("dead.1a2b.incomplete", "live.3c4d.incomplete"):
        (repo / "blobs" / name).touch()
    with FileLock(locks / "live.lock"):
        resolve(repo="me/gguf")
    assert [path.name for path in repo.glob("blobs/*.incomplete")] == ["live.3c4d.incomplete"]


def test_only_what_this_program_fetched_is_deleted(repo):
    theirs = Path(hf_hub_download("me/gguf", "m-Q8_0.gguf"))
    assert resolve(repo="me/gguf:Q8_0") == theirs
    ours = resolve(repo="me/gguf")
    assert (repo / ".slotpool/fetched-1" / ours.parent.name / ours.name).exists()
    with pytest.raises(downloads.ForeignDownloadError, match="did not download me/gguf:Q8_0"):
        downloads.delete("me/gguf:Q8_0")
    downloads.delete("me/gguf:Q4_K_M")
    assert [*repo.glob("blobs/*")] == [theirs.resolve()]


def test_a_blob_of_the_shared_store_goes_with_its_last_repository(repo):
    blobs = [resolve(repo=name, token=TOKEN).resolve() for name in ("me/gguf", "gated/gguf")]
    for blob in blobs:  # as after a Xet download
        assert publish_blob_to_shared_store(
            blob_path=str(blob),
            xet_hash="a" * 64,
            cache_dir=repo.parent,
            expected_size=blob.stat().st_size,
        )
    shared = blobs[0].resolve()
    downloads.delete("me/gguf:Q4_K_M")
    assert ([*repo.glob("blobs/*")], shared.exists()) == ([], True)
    downloads.delete("gated/gguf:Q4_K_M")
    assert not shared.exists()


def test_with_nothing_cached_a_busy_hub_is_asked_again(hub):
    hub.failing = True
    with patch("time.sleep") as sleep, pytest.raises(ModelError, match="HTTP 503"):
        resolve(repo="me/gguf")
    assert [call.args[0] for call in sleep.call_args_list] == [1, 2, 4]
    with patch("time.sleep", lambda _: setattr(hub, "failing", False)):
        assert resolve(repo="me/gguf").is_file()
