"""Which models a router lists, and with which settings."""

import math

import pytest

from gateway.config.flags import SettingsError
from gateway.control.configuration import Configuration
from tests.projectors import tiny_projector
from tests.tiny import tiny_lora, tiny_model
from worker.models import downloads, hub_cache
from worker.models.errors import ModelError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def cache(home, *files):
    repo = home / "cache/models--me--m"
    touch(repo / "blobs", *files)
    (snapshot := repo / "snapshots/1").mkdir(parents=True)
    for file in files:
        (snapshot / file).symlink_to(f"../../blobs/{file}")
        hub_cache.mark_ours(repo, "1", file)
    return repo


def read(home, *flags, preset=None):
    if preset is not None:
        (home / "p.ini").write_bytes(preset.encode())
        flags = (*flags, "--models-preset", "p.ini")
    found = Configuration.read(flags)
    return {model.settings.name: model for model in found.models}, found.model_configs


def test_a_folders_files_and_subfolders_are_models(home):
    touch(home / "m", "x.gguf", "mmproj-x.gguf", "._x.gguf", "notes.txt", "empty/README")
    touch(home / "m", *(f"big/big-0000{n}-of-00002.gguf" for n in (1, 2)), "big/a.gguf")
    touch(home / "m", "top-00001-of-00002.gguf", "top-00002-of-00002.gguf", "raw/w.safetensors")
    models, _ = read(home, "--models-dir", "m")
    assert {name: model.settings.model for name, model in models.items()} == {
        "x": "m/x.gguf",
        "top": "m/top-00001-of-00002.gguf",
        "big": "m/big/big-00001-of-00002.gguf",
        "big/a": "m/big/a.gguf",
        "raw": "m/raw",
    }


def test_no_model_of_a_deep_or_crowded_folder_is_lost_and_the_rest_is_named(home):
    names = [
        *("pear-9B-mtp-Q4_K_M", "plum-Q4_K_M-imatrix", "fig", "fig/fig-Q4_0", "fig/fig-Q8_0"),
        *("acme/lime-GGUF/lime-Q4_K_M", "acme/kiwi-GGUF/Q8_0/kiwi", "a/b/c/d/e/deep"),
    ]
    touch(home / "m", *(f"{name}.gguf" for name in names))
    for name in names:
        tiny_model(home / f"m/{name}.gguf")
    tiny_lora(home / "m/fig/fig-lora.gguf", seed=1)
    tiny_projector(home / "m/acme/lime-GGUF/lime-vision.gguf")
    tiny_model(home / "m/pear-mtp.gguf", architecture="qwen35", only="head")
    (home / "m/acme/loop").symlink_to(home / "m")

    found = Configuration.read(["--models-dir", "m"])
    assert {each.settings.aliases: each.settings.model for each in found.models} == {
        ("pear-9B-mtp-Q4_K_M",): "m/pear-9B-mtp-Q4_K_M.gguf",
        ("plum-Q4_K_M-imatrix",): "m/plum-Q4_K_M-imatrix.gguf",
        ("fig.gguf",): "m/fig.gguf",
        ("fig", "fig/fig-Q4_0"): "m/fig/fig-Q4_0.gguf",
        ("fig/fig-Q8_0",): "m/fig/fig-Q8_0.gguf",
        ("acme/lime-GGUF/lime-Q4_K_M", "acme/lime-GGUF"): "m/acme/lime-GGUF/lime-Q4_K_M.gguf",
        ("acme/kiwi-GGUF/Q8_0/kiwi", "acme/kiwi-GGUF/Q8_0"): "m/acme/kiwi-GGUF/Q8_0/kiwi.gguf",
    }
    reasons = dict(line.split(" is passed over: ") for line in found.passed_over)
    assert {path: reason.split(",")[0] for path, reason in reasons.items()} == {
        "m/a/b/c/d/e": "it lies more than 4 folders down",
        "m/acme/loop": "it links to a folder above it",
        "m/acme/lime-GGUF/lime-vision.gguf": "it is a projector",
        "m/fig/fig-lora.gguf": "it is a LoRA adapter",
        "m/pear-mtp.gguf": "it is a draft head",
    }


def test_presets_whose_names_end_alike_keep_their_names(home):
    preset = "[coder:7b-instruct]\nm = small\n[coder:14b-instruct]\nm = large\n"
    models, _ = read(home, preset=preset)
    assert {name: each.settings.model for name, each in models.items()} == {
        "coder:7b-instruct": "small",
        "coder:14b-instruct": "large",
    }


def test_a_preset_takes_variables_as_keys_and_may_turn_off_what_is_lacking(home):
    preset = (
        "[*]\nLLAMA_ARG_CTX_SIZE = 512\nLLAMA_ARG_JINJA = true\nLLAMA_ARG_ENDPOINT_METRICS = 1\n"
        "__PRESET_LOAD_ON_STARTUP = true\nagent = false\n[a]\nLLAMA_ARG_MODEL = x\n"
    )
    model = read(home, preset=preset)[0]["a"]
    assert (model.settings.model, model.settings.n_ctx, model.policy.load_at_start) == (
        "x",
        512,
        True,
    )
    with pytest.raises(SettingsError, match="agent"):
        read(home, preset="[a]\nm = x\nagent = true")


def test_a_mark_in_a_list_or_in_json_begins_no_comment(home):
    preset = (
        '[a]\nm = x ; c\nsamplers = top_k;min_p ; c\nchat-template-kwargs = {"a": "b ; #c"} # d'
    )
    models, offers = read(home, preset=preset)
    assert models["a"].settings.model == "x"
    assert offers["a"].params["samplers"] == ("top_k", "min_p")
    assert offers["a"].chat_settings.template_kwargs == {"a": "b ; #c"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("flag", ["--models-preset", "--config", "--api-key-file"])
def test_a_file_that_is_not_utf8_is_told_how_to_be_saved(home, flag, encoding):
    (home / "file").write_text("# café\n", encoding)
    with pytest.raises(SettingsError, match="save it as UTF-8"):
        read(home, "--models-dir", ".", flag, "file")


def test_a_subfolder_or_a_download_brings_its_projector_and_its_draft_head(home):
    touch(home / "m/v", "v-Q8_0.gguf", "mmproj-f32.gguf", "v-mmproj-Q8_0.gguf", "mtp-v.gguf")
    repo = cache(home, "m-F16.gguf", "mmproj-F16.gguf", "mtp-m.gguf")
    models, _ = read(home, "--models-dir", "m")
    assert [(each.settings.projector, each.settings.draft_model) for each in models.values()] == [
        (f"{repo}/snapshots/1/mmproj-F16.gguf", f"{repo}/snapshots/1/mtp-m.gguf"),
        ("m/v/v-mmproj-Q8_0.gguf", "m/v/mtp-v.gguf"),
    ]
    own = read(home, "--models-dir", "m", preset="[v]\nhfd = me/draft")[0]["v"].settings
    assert (own.draft_model, own.draft_hf_repo) == ("", "me/draft")


@pytest.mark.parametrize(
    ("edit", "flags"),
    [
        ("port = 1\ntimeout = 1\nmax-queue = 1", ["--port", "--timeout"]),
        ("cache-ram = 1\ncache-disk = 1", ["--cache-ram", "--cache-disk"]),
        ("temp = 0.1\nc = 99\nqueue-timeout = 1", []),
    ],
)
def test_what_needs_a_restart_is_named(home, edit, flags):
    (file := home / "c.toml").write_text(text := 'cache-dir = "kv"\n[[models]]\nmodel = "a"\n')
    before = Configuration.read(["--config", "c.toml"])
    file.write_text(f"{edit}\n{text}")
    assert before.flags_needing_restart(Configuration.read(["--config", "c.toml"])) == flags


def test_flags_beat_a_section_which_beats_the_star(home):
    preset = (
        "\ufeffversion = 1\r\n[*]\r\nc = 1 ; all\r\nnp=2\r\nb = 3\rport = 1\n"
        "[a] # first\nm = old\n[a]\nmodel = a.gguf\nLLAMA_ARG_N_PARALLEL = 5\nb = 6\n"
        "no-mmap = on\nalias = x, y\nstop-timeout = 3\nsleep-idle-seconds = 9\npin = 1\n"
    )
    [model] = read(home, "-b", "7", "-a", "ignored", preset=preset)[0].values()
    own = model.settings
    assert (own.model, own.n_ctx, own.n_slots, own.n_batch, own.mmap) == ("a.gguf", 1, 5, 7, False)
    assert own.aliases == ("a", "x", "y")
    assert (model.policy.idle_seconds, model.policy.pinned) == (math.inf, True)
    [unpinned] = read(home, preset=preset.replace("pin = 1", ""))[0].values()
    assert (unpinned.policy.idle_seconds, unpinned.policy.pinned) == (9, False)


@pytest.mark.parametrize(
    ("preset", "words"),
    [
        ("[a]\nm = x\nctx-sise = 1", r"did you mean --ctx-size\? \(at line 3\)"),
        ("[a]\n\nc = lots", r"write a whole number \(at line 3\)"),
        ("[a\n", r"write \[name\] or key = value \(at line 1\)"),
        ("[a]\nm = x\n[b]\nm = y\nalias = a", r"both called 'a' \(p.ini, at line 3\)"),
        ("[*]\npin = on\n[a]\nm = x\n[b]\nm = y", "2 models have pin or load-on-startup"),
        ("[a]\nsleep-idle-seconds = 0", "above 0, or -1"),
    ],
)
def test_a_bad_preset_names_its_line(home, preset, words):
    with pytest.raises(SettingsError, match=words):
        read(home, "--models-max", "1", preset=preset)


@pytest.mark.parametrize(
    ("written", "meant"),
    [('"my #1.gguf" ; new', "my #1.gguf"), ("'a b'", "a b"), ('"a" b "c"', '"a" b "c"')],
)
def test_quotes_around_a_whole_value_are_dropped(home, written, meant):
    assert read(home, preset=f"[a]\nm = {written}")[0]["a"].settings.model == meant


def test_a_section_with_no_model_fails_alone(home):
    models, _ = read(home, preset="[a]\nm = x\n[gone]\nc = 1")
    assert models["a"].fault == ""
    assert models["gone"].fault == "[gone] needs the key model or hf-repo (p.ini, at line 3)"


def test_downloads_are_named_by_their_quant_and_presets_add_to_them_or_hide_them(home):
    cache(home, "m-UD-Q4_K_XL.gguf", "m-f16.gguf", "m-Q2-00001-of-00002.gguf")
    preset = "[me/m:UD-q4_k_xl]\nc = 9\n[mine]\nhf = me/m:F16\ndedup-cache-models = 1"
    models, offers = read(home, preset=preset)
    assert models["me/m:UD-q4_k_xl"].settings.n_ctx == 9
    assert models["me/m:UD-q4_k_xl"].settings.aliases == ("me/m:UD-q4_k_xl", "me/m:Q4_K_XL")
    hidden = {name: offer.hidden for name, offer in offers.items()}
    assert hidden == {"me/m:F16": True, "me/m:UD-q4_k_xl": False, "mine": False}


def test_a_config_is_a_router_only_with_a_routers_key(home):
    (file := home / "c.toml").write_text(tables := '[[models]]\nmodel = "a"\npin = true\n')
    assert not Configuration.read(["--config", "c.toml"]).router
    file.write_text(f"models-max = 2\n{tables}")
    assert Configuration.read(["--config", "c.toml"]).router.max_models == 2
    assert not Configuration.read(["-m", "a", "--models-max", "2"]).router


def test_deleting_keeps_what_another_quant_uses(home):
    repo = cache(home, "m-Q8_0.gguf", "m-F16.gguf", "mmproj-F16.gguf")
    downloads.delete("me/m:F16")
    assert {path.name for path in repo.glob("blobs/*")} == {"m-Q8_0.gguf", "mmproj-F16.gguf"}
    downloads.delete("me/m:Q8_0")
    assert list(repo.glob("blobs/*")) == []


def test_deleting_follows_no_link_out_of_the_folder(home):
    touch(home / "mine", "m-F16.gguf", "m-Q8_0.gguf")
    repo = cache(home)
    (repo / "snapshots/1/m-F16.gguf").symlink_to(home / "mine/m-F16.gguf")
    hub_cache.mark_ours(repo, "1", "m-F16.gguf")
    hub_cache.mark_ours(repo, "2", "m-Q8_0.gguf")
    downloads.delete("me/m:F16")
    (repo / "snapshots/2").symlink_to(home / "mine")
    with pytest.raises(ModelError, match="lies outside"):
        downloads.delete("me/m:Q8_0")
    assert len(list((home / "mine").iterdir())) == 2
