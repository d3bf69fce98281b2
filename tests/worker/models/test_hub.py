"""`-hf`, through the real client, against a hub on loopback."""

import shutil
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.tiny import tiny_model
from tests.worker.models.conftest import SPLIT
from tests.worker.models.standin import TOKEN, Hub
from tests.worker.models.synthetic import write_checkpoint
from worker.models.errors import ModelError
from worker.models.header import read_header
from worker.models.resolve import resolve


def go_down(hub: Hub) -> None:
    hub.shutdown()
    hub.server_close()


def test_only_the_default_file_is_downloaded_once_with_a_bar(
    hub: Hub, capsys: pytest.CaptureFixture[str]
) -> None:
    path = resolve(repo="me/gguf")
    assert path.read_bytes() == (hub.root / "me/gguf/m-Q4_K_M.gguf").read_bytes()
    assert "m-Q4_K_M.gguf: 100%" in capsys.readouterr().err
    assert resolve(repo="me/gguf") == path
    assert hub.downloads == ["m-Q4_K_M.gguf"]


def test_every_part_of_a_split_file_is_downloaded(hub: Hub) -> None:
    assert resolve(repo="me/gguf:f16").name == Path(SPLIT[0]).name
    assert hub.downloads == SPLIT


@pytest.mark.usefixtures("hub")
def test_a_named_file_wins_over_the_quant() -> None:
    assert resolve(repo="me/gguf:F16", file="m-Q8_0.gguf").name == "m-Q8_0.gguf"
    assert resolve(repo="me/gguf", path="m-Q8_0.gguf").name == "m-Q8_0.gguf"


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("repo", ["me/gguf:Q8_0", "me/llama"])
def test_a_local_path_beside_a_repository_is_passed_over_with_a_warning(
    repo: str, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    path, local = resolve(repo=repo), str(tiny_model(tmp_path / "m-Q4_K_M.gguf"))
    assert resolve(repo=repo, path=local, offline=True) == resolve(repo=repo, path=local) == path
    assert caplog.text.count(f"{local} is not used: the model is {path.name}") == 2


@pytest.mark.parametrize("name", ["X-27B-MTP-Q4_K_M.gguf", "X-Imatrix-Q4_K_M.gguf"])
def test_a_model_whose_name_tells_of_its_draft_head_or_matrix_loads(hub: Hub, name: str) -> None:
    (folder := hub.root / "me/named").mkdir()
    tiny_model(folder / name.lower())
    with pytest.raises(ModelError, match=f"choose it with --hf-file: {name.lower()}"):
        resolve(repo="me/named")
    assert resolve(repo="me/named", file=name.lower()).name == name.lower()
    tiny_model(folder / name)
    assert resolve(repo="me/named").name == name


def test_llama_cache_holds_the_downloads(
    hub: Hub, tmp_path: Path, cache: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    path = resolve(repo="me/gguf")
    assert path == tmp_path / "llama/models--me--gguf/snapshots" / hub.commit / "m-Q4_K_M.gguf"
    shutil.rmtree(cache)  # as if llama-server had downloaded it
    assert resolve(repo="me/gguf", offline=True) == path
    assert not Path(constants.HF_HUB_CACHE).exists()
    monkeypatch.setenv("LLAMA_CACHE", str(path))
    with pytest.raises(ModelError, match="set LLAMA_CACHE"):
        resolve(repo="me/gguf")


def test_model_endpoint_wins_over_the_clients_own(
    hub: Hub, monkeypatch: pytest.MonkeyPatch
) -> None:
    hub.failing = True
    with Hub(hub.root) as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MODEL_ENDPOINT", f"{mirror.url}/")
        assert [resolve(repo="me/gguf").name] == mirror.downloads
        mirror.shutdown()
    with pytest.raises(ModelError, match=f"cannot get me/llama from {mirror.url} "):
        resolve(repo="me/llama")
    monkeypatch.setenv("MODEL_ENDPOINT", mirror.url.removeprefix("http://"))
    with pytest.raises(ModelError, match=r"MODEL_ENDPOINT is '127.*https://HOST"):
        resolve(repo="me/gguf")


@pytest.mark.parametrize("repo", ["me/gguf:F16", "me/llama"])
def test_a_cached_model_starts_without_the_hub(
    hub: Hub, repo: str, caplog: pytest.LogCaptureFixture
) -> None:
    path = resolve(repo=repo)
    hub.failing = True
    assert resolve(repo=repo) == path
    assert "HTTP 503" in caplog.text
    go_down(hub)
    assert resolve(repo=repo) == path
    assert "check the network" in caplog.text
    caplog.clear()
    assert resolve(repo=repo, offline=True) == path
    assert not caplog.text


def test_offline_another_quant_is_made_from_the_downloaded_weights(hub: Hub) -> None:
    default = read_header(resolve(repo="me/llama"))
    go_down(hub)
    wider = read_header(resolve(repo="me/llama:F32", offline=True))
    assert wider.weights_bytes > 3 * default.weights_bytes


def test_a_converted_model_no_longer_needs_its_weights(hub: Hub) -> None:
    path = resolve(repo="me/llama")
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.downloads.clear()
    assert resolve(repo="me/llama", offline=True) == resolve(repo="me/llama") == path
    assert hub.downloads == ["config.json"]


def test_a_new_commit_is_converted_anew(hub: Hub) -> None:
    assert read_header(resolve(repo="me/llama")).n_layer == 2
    write_checkpoint(hub.root / "me/llama", shards=2, num_hidden_layers=1)
    hub.commit = "2" * 40
    assert read_header(resolve(repo="me/llama")).n_layer == 1
    assert read_header(resolve(repo="me/llama", offline=True)).n_layer == 1


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub: Hub) -> None:
    write_checkpoint(hub.root / "me/other", hidden_act="relu")
    with pytest.raises(ModelError, match='hidden_act is "relu"'):
        resolve(repo="me/other")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.usefixtures("hub")
def test_a_gated_repository_needs_a_token() -> None:
    with pytest.raises(ModelError, match=r"gated/gguf is gated.*HF_TOKEN"):
        resolve(repo="gated/gguf")
    assert resolve(repo="gated/gguf", token=f"{TOKEN}\n").is_file()


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("repo", "file", "message"),
    [
        ("me/absent", "", "no repository me/absent"),
        ("me/a--b", "", "not a repository's name"),
        ("me/gguf:Q5_0", "", "no Q5_0 file; it has .*m-Q8_0.gguf"),
        ("me/gguf", "absent.gguf", "no file absent.gguf; it has"),
        ("me/llama", "config.json", "not a GGUF file; name the repository alone"),
    ],
)
def test_asking_for_what_is_not_there(repo: str, file: str, message: str) -> None:
    with pytest.raises(ModelError, match=message):
        resolve(repo=repo, file=file)


def test_a_repository_that_lacks_a_part(hub: Hub) -> None:
    (hub.root / "me/gguf" / SPLIT[1]).unlink()
    with pytest.raises(ModelError, match=f"lacks the part {SPLIT[1]}"):
        resolve(repo="me/gguf:F16")


def test_an_uncached_model_needs_the_hub(hub: Hub) -> None:
    resolve(repo="me/gguf")
    go_down(hub)
    with pytest.raises(ModelError, match=f"cannot get me/gguf from {hub.url}"):
        resolve(repo="me/gguf:Q8_0")
    with pytest.raises(ModelError, match="me/gguf:Q8_0 is not cached"):
        resolve(repo="me/gguf:Q8_0", offline=True)


@pytest.mark.usefixtures("hub")
def test_a_download_folder_that_cannot_be_made() -> None:
    Path(constants.HF_HUB_CACHE).write_text("a file in the way")
    with pytest.raises(ModelError, match="set HF_HOME"):
        resolve(repo="me/gguf")
