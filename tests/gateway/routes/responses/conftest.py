from contextlib import ExitStack
from functools import cache

import pytest

from tests.dying.faults import FaultyServer
from tests.gateway.routes.responses.checks import key_table, using
from tests.gateway.routes.thinker import TEMPLATE

KEYS = {"ann": "", "bob": "", "serial": "max-requests = 1", "counted": "", "leaving": ""}


@pytest.fixture(scope="package")
def store_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "keys.toml"
    path.write_text("".join(key_table(*key) for key in KEYS.items()))
    return path


@pytest.fixture(scope="package")
def server_on(tiny_path, config):
    """Returns the one server of a store, as the key `ann` sees it."""
    flags = "-m", tiny_path, "-c", 4096, "-np", 2, "--chat-template", TEMPLATE, "--config", config
    headers = {"Authorization": "Bearer secret-ann"}
    with ExitStack() as started:

        @cache
        def start(location):
            server = FaultyServer(*flags, "--store", location, headers=headers)
            started.callback(lambda: _assert_clean_log(server))
            return started.enter_context(server)

        yield start


def _assert_clean_log(server):
    assert not any(word in server.log for word in ("Traceback", "Warning:")), server.log


@pytest.fixture(scope="package")
def on_sqlite(server_on, store_folder):
    return server_on(store_folder / "store.sqlite")


@pytest.fixture(scope="package")
def on_postgresql(server_on, postgres):
    return server_on(postgres.new_database())


@pytest.fixture(params=["on_sqlite", "on_postgresql"])
def ann(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bob(ann):
    return using(ann, "bob")
