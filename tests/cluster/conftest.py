import pytest

from tests.cluster.kubernetes import IS_SANDBOXED, Cluster, add_volume, apply
from tests.tiny import tiny_model

# Outside the sandbox of `make test-cluster`, these tests cannot run.
collect_ignore_glob = [] if IS_SANDBOXED else ["test_*.py"]

N_CLAIMS = 6


@pytest.fixture(scope="session")
def cluster():
    """A running cluster, with volumes for the chart's claims, and the claim `models`."""
    cluster = Cluster()
    cluster.start()
    for number in range(N_CLAIMS):
        add_volume(f"disk-{number}")
    models = add_volume("models", "ReadOnlyMany")
    tiny_model(models / "tiny.gguf", n_ctx_train=65536)
    (models / "broken.gguf").write_bytes((models / "tiny.gguf").read_bytes()[:50_000])
    spec = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
    apply("PersistentVolumeClaim", "models", spec=spec)
    return cluster


@pytest.fixture(autouse=True)
def _saved_logs(cluster):
    yield
    cluster.save_logs()
