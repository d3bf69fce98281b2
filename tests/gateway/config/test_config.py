import re
from pathlib import Path

import pytest

from gateway.config.command import read_command
from gateway.config.flags import SettingsError, build
from gateway.config.settings import ChatSettings, ServerSettings
from protocol.launch.model import ModelSettings
from protocol.model import Adapter
from protocol.params import Params

ONE_MODEL = '[[models]]\nmodel = "a.gguf"\n'
MANUAL = Path(__file__).parents[3] / "docs/configuration.md"


@pytest.fixture
def load(tmp_path):
    def load(text, *flags, **environment):
        (path := tmp_path / "pool.toml").write_bytes(text.encode())
        owners = ServerSettings, ChatSettings, Params
        return read_command(["--config", str(path), *flags], *owners, environment=environment)

    return load


@pytest.fixture
def example():
    return re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[0]


def test_the_manuals_example_gives_each_model_its_own_flags(load, example):
    command = load(example)
    chat, embedder, reranker = (build(ModelSettings, given) for given in command.models)
    assert build(ServerSettings, command.shared).port == 8080
    assert (chat.name, chat.gpus, chat.n_ctx, chat.generates) == ("chat", (0, 1, 2), 32768, True)
    assert (embedder.gpus, embedder.embeddings, embedder.n_ctx) == ((3,), True, 0)
    assert (reranker.name, reranker.reranking) == ("rerank", True)
    assert build(ChatSettings, command.models[0]).template_kwargs == {"enable_thinking": False}
    assert [build(Params, given).temperature for given in command.models] == [0.6, 0.8, 0.8]


def test_a_file_reads_the_same_with_a_byte_order_mark_and_crlf(load):
    text = ONE_MODEL + "grammar = '''\nroot ::= x\nx ::= \"x\"\n'''\n"
    assert load("\ufeff" + text.replace("\n", "\r\n")) == load(text)


@pytest.mark.parametrize("key", ["ctx-size", "ctx_size", "c", "--ctx-size"])
@pytest.mark.parametrize("value", ["512", '"512"'])
def test_a_key_is_any_spelling_of_its_flag(load, key, value):
    assert build(ModelSettings, load(f"{ONE_MODEL}{key} = {value}").models[0]).n_ctx == 512


@pytest.mark.parametrize("version", ["1", '"1"'])
def test_the_version_may_be_given_or_left_out(load, version):
    assert load(f"version = {version}\n{ONE_MODEL}") == load(ONE_MODEL)


def test_a_switch_takes_true_or_false_under_either_of_its_names(load):
    command = load(f"slots = false\n{ONE_MODEL}no-mmap = true\nno-kv-offload = false\njinja = true")
    model = build(ModelSettings, command.models[0])
    assert (model.mmap, model.kv_offload, command.ignored) == (False, True, ["--jinja"])
    assert build(ServerSettings, command.shared).no_slots


def test_a_table_beats_flags_which_beat_the_top_of_the_file_which_beats_variables(load):
    environment = {f"LLAMA_ARG_{name}": "1" for name in ("CTX_SIZE", "BATCH", "UBATCH", "THREADS")}
    text = f"b = 2\nub = 2\nt = 2\n{ONE_MODEL}t = 4"
    [given] = load(text, "-ub", "3", "-t", "3", **environment, LLAMA_ARG_HF_REPO="o/n").models
    model = build(ModelSettings, given)
    assert (model.n_ctx, model.n_batch, model.n_ubatch, model.threads) == (1, 2, 3, 4)
    assert not model.hf_repo


def test_paths_start_from_the_files_folder_or_from_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    command = load(
        f'ssl-key-file = "tls/key.pem"\n{ONE_MODEL}lora = ["l.gguf", "/abs.gguf"]\n'
        'lora-scaled = "~/s.gguf:0.5"\nchat-template-file = "chat.jinja"',
        *("--slot-save-path", "typed"),
    )
    model = build(ModelSettings, command.models[0])
    assert (model.model, model.name) == (f"{tmp_path}/a.gguf", "a.gguf")
    assert model.all_adapters == (
        Adapter(f"{tmp_path}/l.gguf", 1),
        Adapter("/abs.gguf", 1),
        Adapter("/home/me/s.gguf", 0.5),
    )
    assert model.slot_save_path == "typed"
    assert build(ChatSettings, command.models[0]).template == "{{ messages }}"
    assert build(ServerSettings, command.shared).ssl_key_file == f"{tmp_path}/tls/key.pem"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{ONE_MODEL}ctx-sise = 5", "models[0].ctx-sise: the flag --ctx-sise is not supported"),
        (f"{ONE_MODEL * 2}parallel = 'x'", "models[1].parallel: --parallel 'x': write a whole"),
        (f"{ONE_MODEL}port = 1", "models[0].port: this is for the whole server"),
        (f"{ONE_MODEL}alias = {{a = 1}}", "models[0].alias: write a string"),
        (f"{ONE_MODEL}alias = 2024-01-01", "models[0].alias: write a string"),
        (f"{ONE_MODEL}[[models]]\nalias = 'b'", "models[1] needs the key model or hf-repo"),
        (ONE_MODEL * 2, "alias: two models are called 'a.gguf'"),
        (f"port = -1\n{ONE_MODEL}", "pool.toml: port: --port '-1': must be at least 0"),
        (f"version = 2\n{ONE_MODEL}", "version is 2; this release reads 1"),
        (f"config = 'b.toml'\n{ONE_MODEL}", "config: a config file cannot name another"),
        (f"model = 'b.gguf'\n{ONE_MODEL}", "name each model in a [[models]] table"),
        ("[models]\nmodel = 'a'", "models: give each model a [[models]] table"),
        (f"{ONE_MODEL}alias = chat", "line 3"),
    ],
)
def test_an_error_names_its_key(load, text, words):
    with pytest.raises(SettingsError, match=re.escape(words)):
        load(text)
