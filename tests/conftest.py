import pytest
from hypothesis import HealthCheck, settings

from tests.checkpoints import CHAT
from tests.postgres import Postgres
from tests.server import Server
from tests.simgpu.device import SimulatedGpus
from tests.tiny import tiny_model

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol():
    """The real model, called `smol`, on two workers with two slots of 1,024 tokens each."""
    with Server("-hf", CHAT, "-a", "smol", "--workers", 2, "-c", 2048, "-np", 2) as server:
        yield server
        assert [worker["restarts"] for worker in server.workers] == [0, 0], server.log


@pytest.fixture(scope="module", params=["own device", "simulated GPU"])
def device(request):
    """A server's environment: the machine as it is, or with a simulated GPU that computes."""
    return SimulatedGpus().environment if request.param == "simulated GPU" else {}


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    """Random weights, and a context so long that an endless generation lasts for minutes."""
    return tiny_model(
        tmp_path_factory.mktemp("tiny") / "tiny.gguf", n_ctx_train=65536, fill_in=True
    )


@pytest.fixture(scope="session")
def tiny(tiny_path):
    """That model, on one worker with four slots of 2,048 tokens."""
    with Server("-m", tiny_path, "-c", 8192, "-np", 4) as server:
        yield server
        assert [worker["restarts"] for worker in server.workers] == [0], server.log


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """Keep every test away from the store of the user who runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def postgres():
    """A PostgreSQL server of the tests' own. Without its programs, a test is skipped."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_location(request, tmp_path):
    """A value for --store: a new file, or a new database."""
    if request.param == "sqlite":
        return str(tmp_path / "store.sqlite")
    return request.getfixturevalue("postgres").new_database()
