import pytest

from worker.models.errors import ModelError
from worker.models.names import RepoSpec, choose_gguf, parse_spec

FILES = [
    "README.md",
    "imatrix-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "m-Q6_K_L.gguf",
    "m-UD-Q2_K_XL.gguf",
    "m.f16.gguf",
    "m.q6_k.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        (" owner/name.v2 \n", RepoSpec("owner/name.v2")),
        ("owner/name:q4_k_m", RepoSpec("owner/name", "Q4_K_M")),
        ("owner/name:latest", RepoSpec("owner/name")),
        ("hf.co/owner/name:Q8_0", RepoSpec("owner/name", "Q8_0")),
        ("https://huggingface.co/owner/name/?library=x", RepoSpec("owner/name")),
        ("https://huggingface.co/owner/name/tree/main", RepoSpec("owner/name")),
        (
            "https://huggingface.co/owner/name/resolve/v1/a/m%201.gguf?download=true",
            RepoSpec("owner/name", file="a/m 1.gguf", revision="v1"),
        ),
    ],
)
def test_ways_to_name_a_repository(text: str, spec: RepoSpec) -> None:
    assert parse_spec(text) == spec


@pytest.mark.parametrize("text", [" ", "name", "a/b/c", "./m.gguf", "a b/c", "a/b:Q4:0"])
def test_what_names_no_repository(text: str) -> None:
    with pytest.raises(ModelError, match="-hf takes owner/name"):
        parse_spec(text)


@pytest.mark.parametrize(
    ("quant", "file"),
    [
        ("F16", "m.f16.gguf"),
        ("Q6_K", "m.q6_k.gguf"),
        ("UD-Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("Q4_K_M", None),
    ],
)
def test_a_quant_matches_a_whole_word_of_a_model_file(quant: str, file: str | None) -> None:
    assert choose_gguf(FILES, quant) == file


def test_the_default_is_q4_k_m_then_q8_0_then_the_first_model() -> None:
    assert choose_gguf([*FILES, "m-Q4_K_M.gguf"], "") == "m-Q4_K_M.gguf"
    assert choose_gguf(FILES, "") == "Q8_0/m-Q8_0-00001-of-00002.gguf"
    assert choose_gguf(FILES[:5], "") == "m-BF16.gguf"
