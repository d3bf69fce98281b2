"""Long texts: beside the loop, and in parts."""

import signal
from random import Random

import psutil
import pytest

from protocol.results import Cancelled, Failure, Tokenized
from protocol.tasks import SHORT_WORK, Cancel, Tokenize
from scripts.native import llama_cpp_tree
from tests.server import eventually
from tests.vocabularies import vocabulary_of
from worker.engine.library import llama_cpp
from worker.tokenizer.loop import TokenizerLoop
from worker.tokenizer.prompts import PromptTokenizer


class Link:
    def __init__(self, *tasks):
        self.tasks, self.results = list(tasks), []

    def receive(self, wakeup_fd):
        tasks, self.tasks = self.tasks, []
        return tasks

    def send(self, step):
        self.results += step.results


@pytest.fixture
def looping(tiny_path, monkeypatch):
    """A loop that has begun a long text, with which it does `fate`, and then a short one."""

    def start(fate):
        monkeypatch.setattr(
            PromptTokenizer, "tokenize", lambda _, pieces, *__: [] if pieces == ("hi",) else fate()
        )
        link = Link(
            Tokenize(id=1, prompts=(("x" * SHORT_WORK,),)), Tokenize(id=2, prompts=(("hi",),))
        )
        loop = TokenizerLoop(link, vocabulary_of(tiny_path))
        loop.step()
        return link, loop

    return start


def test_a_short_text_passes_an_endless_one_which_ends_when_it_is_cancelled(looping):
    before = set(psutil.Process().children())
    link, loop = looping(signal.pause)
    [fork] = set(psutil.Process().children()) - before
    link.tasks = [Cancel(1)]
    loop.step()
    assert link.results == [Tokenized(2, (b"",)), Cancelled(1)]
    assert not fork.is_running()


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "crashes"), (signal.SIGPROF, "limit of 30 s")]
)
def test_a_long_text_that_crashes_or_runs_out_of_time_fails_alone(looping, number, words):
    link, loop = looping(lambda: signal.raise_signal(number))
    eventually(lambda: loop.step() or len(link.results) == 2)
    short, long = link.results
    assert (short, type(long), long.id) == (Tokenized(2, (b"",)), Failure, 1)
    assert words in long.message


def in_one_call(vocabulary, text, add_special, parse_special):
    data = text.encode()
    tokens = (llama_cpp.llama_token * (len(data) + 8))()
    n = llama_cpp.llama_tokenize(
        vocabulary.pointer, data, len(data), tokens, len(tokens), add_special, parse_special
    )
    return tokens[:n]


@pytest.mark.parametrize("name", ["qwen35", "llama-spm", "phi-3", "bert-bge", "gpt-neox", "mpt"])
def test_a_text_of_many_special_tokens_goes_in_parts_and_gets_the_same_tokens(name, monkeypatch):
    vocabulary = vocabulary_of(llama_cpp_tree() / "models" / f"ggml-vocab-{name}.gguf")
    special = [token.text for token in vocabulary.info().special][:12]
    pieces = [*special, *(text[:-1] for text in special), *[" ", "   ", "\n", "river", "🦩"] * 3]
    text = "".join(Random(0).choices(pieces, k=10_000))
    options = [{"add_special": a, "parse_special": p} for a in (False, True) for p in (False, True)]
    whole = [in_one_call(vocabulary, text, **each) for each in options]
    sizes, native = [], llama_cpp.llama_tokenize
    monkeypatch.setattr(llama_cpp, "llama_tokenize", lambda *a: sizes.append(a[2]) or native(*a))
    for each, tokens in zip(options, whole, strict=True):
        sizes.clear()
        assert vocabulary.tokenize(text, **each) == tokens
    assert max(sizes) < len(text) / 4
