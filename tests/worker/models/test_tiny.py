"""The tiny models have the properties that other tests lean on."""

from pathlib import Path

from tests.tiny import tiny_lora, tiny_model
from tests.worker.models.bare import load
from worker.engine.library import llama_cpp


def test_a_seed_decides_the_file(tmp_path: Path) -> None:
    first, again, other = (
        tiny_model(tmp_path / name, seed=seed).read_bytes()
        for name, seed in [("a", 1), ("b", 1), ("c", 2)]
    )
    assert first == again != other


def test_greedy_replies_are_varied_endless_and_depend_on_the_whole_prompt(tmp_path: Path) -> None:
    with load(tiny_model(tmp_path / "tiny.gguf")) as model:
        replies = [model.greedy(f"{word} is the word", 24) for word in ("One", "Two", "Six")]
        assert not any(model.ends(token) for reply in replies for token in reply)
    assert len(set(map(tuple, replies))) == 3
    assert all(len(set(reply)) > 8 for reply in replies)


def test_each_adapter_changes_the_greedy_reply(tmp_path: Path) -> None:
    with load(tiny_model(tmp_path / "tiny.gguf")) as model:
        replies = {tuple(model.greedy("Hello", 4))}
        for seed in (1, 2):
            model.adapt(tiny_lora(tmp_path / f"{seed}.gguf", seed=seed))
            replies.add(tuple(model.greedy("Hello", 4)))
    assert len(replies) == 3


def test_fill_in_tokens_are_there_only_when_asked_for(tmp_path: Path) -> None:
    roles = ["pre", "suf", "mid", "rep", "sep"]
    for fill_in, expected in [(False, [-1] * 5), (True, [267, 268, 269, 270, 271])]:
        with load(tiny_model(tmp_path / f"{fill_in}.gguf", fill_in=fill_in)) as model:
            ids = [getattr(llama_cpp, f"llama_vocab_fim_{role}")(model.vocab) for role in roles]
        assert ids == expected
