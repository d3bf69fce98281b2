"""How a user names a llama.cpp: a folder, or a revision of a git repository."""

import subprocess
import tomllib

import pytest

from gateway.engines import sources
from gateway.engines.cache import BuildError, cached
from scripts.native import ROOT


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/build"


class Repository:
    def __init__(self, folder):
        self.folder, self.url = folder, folder.as_uri()
        (folder / "include").mkdir(parents=True)
        self.git("init", "--initial-branch=master")

    def git(self, *arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        done = subprocess.run(["git", *identity, *arguments], cwd=self.folder, capture_output=True)
        done.check_returncode()
        return done.stdout.decode().strip()

    def commit(self, text):
        (self.folder / "include/llama.h").write_text(text)
        self.git("add", ".")
        self.git("commit", "-m", text)
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repository(tmp_path):
    repository = Repository(tmp_path / "llama.cpp")
    repository.first = repository.commit("first")
    repository.git("tag", "b100")
    repository.git("checkout", "-b", "topic")
    repository.commit("topic")
    repository.git("checkout", "--detach")
    repository.git("update-ref", "refs/pull/12/head", repository.commit("proposed"))
    repository.git("checkout", "master")
    repository.commit("latest")
    return repository


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        ("master", "latest"),
        ("topic", "topic"),
        (" b100\n", "first"),
        ("{short}", "first"),
        ("pr:12", "proposed"),
        ("#12", "proposed"),
        ("PR 12", "proposed"),
        ("{url}/pull/12/files", "proposed"),
    ],
)
def test_a_revision_is_fetched(repository, wanted, text):
    wanted = wanted.format(short=repository.first[:8], url=repository.url)
    source = sources.find_source(wanted, repository.url)
    assert (source.tree / "include/llama.h").read_text() == text
    assert repository.git("show", f"{source.commit}:include/llama.h") == text


@pytest.mark.parametrize(
    ("wanted", "problem"),
    [
        ("b999", "'b999' is no folder here, and no commit, tag or branch"),
        ("pr:13", "couldn't find remote ref refs/pull/13/head"),
        ("./missing", "there is no folder ./missing"),
        ("{empty}", "it has no include/llama.h"),
    ],
)
def test_a_source_that_is_not_there_is_named(repository, tmp_path, wanted, problem):
    with pytest.raises(BuildError, match=problem):
        sources.find_source(wanted.format(empty=tmp_path), repository.url)


def test_an_edited_folder_is_another_source(repository):
    before = sources.find_source(str(repository.folder))
    (repository.folder / "include/llama.h").write_text("edited")
    after = sources.find_source(str(repository.folder))
    assert (after.commit == before.commit, after.name == before.name) == (True, False)


def test_an_interrupted_build_leaves_nothing_and_the_next_one_succeeds(cache):
    def build(scratch, _log, interrupt=False):
        (scratch / "engine").mkdir()
        if interrupt:
            raise KeyboardInterrupt
        return scratch / "engine"

    with pytest.raises(KeyboardInterrupt):
        cached("engine", lambda *arguments: build(*arguments, interrupt=True))
    assert [path for path in cache.iterdir() if path.is_dir()] == []
    assert cached("engine", build).is_dir()


def test_the_pinned_version_is_the_one_that_is_required():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"{sources.BINDINGS}=={sources.BINDINGS_VERSION}" in required
