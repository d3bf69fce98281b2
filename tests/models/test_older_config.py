"""A checkpoint converts although transformers renames the keys of its config."""

from tests.server import Server
from worker.models.gguf_file import read_part
from worker.models.resolve import resolve

PYTHIA = "EleutherAI/pythia-70m"


def test_gpt_neox_keeps_its_partial_rotation():
    path = resolve(repo=f"{PYTHIA}:F16")
    assert read_part(path).metadata["gptneox.rope.dimension_count"] == 16
    with Server("-m", path, "-c", 256, "-np", 1) as server:
        assert server.complete("1, 2, 3, 4, 5, 6,").ok["content"].startswith(" 7, 8")
