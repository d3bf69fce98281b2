"""--lora-modules, on the command line and in files."""

import shlex
from pathlib import Path

import pytest

from gateway.config.flags import SettingsError
from gateway.control.configuration import Configuration

SQL = '{"name": "sql", "path": "a.gguf", "base_model_name": "owner/base"}'
LAW = '{"name": "org/law", "path": "lr=3/b c.gguf"}'
BOTH = [("sql", "a.gguf"), ("org/law", "lr=3/b c.gguf")]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path))


def read(line):
    return Configuration.read(shlex.split(line))


def adapters(line):
    [model] = read(line).models
    return [(adapter.name, adapter.path) for adapter in model.settings.named_adapters]


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-lora --lora-modules sql=a.gguf 'org/law=lr=3/b c.gguf' --max-lora-rank 64",
        "--lora-modules sql=a.gguf --lora_modules 'org/law=lr=3/b c.gguf'",
        "--lora-modules=sql=a.gguf 'org/law=lr=3/b c.gguf'",
        "--lora-modules 'sql=a.gguf,org/law=lr=3/b c.gguf'",
        "'--lora-modules sql=a.gguf org/law=lr=3/b c.gguf'",
        f"--lora-modules '{SQL}' '{LAW}'",
        f"--lora-modules sql=a.gguf '' '{LAW}'",
        f"--lora-modules '[{SQL}, {LAW}]'",
    ],
)
def test_the_flag_takes_each_form(flags):
    assert adapters(f"{flags} -m base.gguf") == BOTH


@pytest.mark.parametrize(
    "value",
    [
        '["sql=a.gguf", "org/law=lr=3/b c.gguf"]',
        '[{name = "sql", path = "a.gguf"}, {name = "org/law", path = "lr=3/b c.gguf"}]',
    ],
)
def test_a_configs_paths_start_from_its_folder(value, tmp_path):
    Path("pool.toml").write_text(f'[[models]]\nmodel = "base.gguf"\nlora-modules = {value}')
    assert adapters("--config pool.toml") == [(name, f"{tmp_path}/{path}") for name, path in BOTH]


@pytest.mark.parametrize(
    "lines",
    [
        "sql=a.gguf org/law=lr=3/b c.gguf ; a comment",
        f"sql=a.gguf\nlora-modules = {LAW}",
        f"{SQL} {LAW}",
    ],
)
def test_a_preset_takes_several(lines):
    Path("models.ini").write_text(f"[base]\nmodel = base.gguf\nlora-modules = {lines}")
    assert adapters("--models-preset models.ini") == BOTH


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("a.gguf", "write NAME=PATH"),
        ("sql=", "write NAME=PATH"),
        ("=a.gguf", "write NAME=PATH"),
        ("""'{"name": "sql"}'""", "write NAME=PATH"),
        ("'{name: sql}'", "not JSON"),
        ("'sql-*=a.gguf'", "matched exactly"),
        ("sql=a.gguf sql=b.gguf", "two adapters are called 'sql'"),
        ("base.gguf=a.gguf", "both called 'base.gguf'"),
        ("sql=a.gguf -a base,sql", "both called 'sql'"),
    ],
)
def test_a_wrong_value_is_refused(value, words):
    with pytest.raises(SettingsError, match=words):
        read(f"-m base.gguf --lora-modules {value}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("[*]\nlora-modules = sql=x.gguf", "a and b both have an adapter called 'sql'"),
        ("lora-modules = a=x.gguf", "both called 'a'"),
    ],
)
def test_a_routers_names_may_not_collide(line, words):
    Path("models.ini").write_text(f"[a]\nmodel = a.gguf\n[b]\nmodel = b.gguf\n{line}")
    with pytest.raises(SettingsError, match=words):
        read("--models-preset models.ini")
