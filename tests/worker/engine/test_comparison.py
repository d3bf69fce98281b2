"""At load, a GPU's fast paths are compared with plain decoding."""

import numpy as np
import pytest

from tests.engines import engine_of, spec_of
from worker.engine import top_k
from worker.engine.plan import Chunk, Plan


def second_row(engine):
    """The logits after two tokens, the second of which is picked only after its launch."""
    engine.launch(Plan([Chunk(0, 0, [1], 1)], ()))
    engine.launch_ahead(Plan([Chunk(0, 1, [0], 1)], ()), lambda _: [7])
    outputs = engine.collect()
    return outputs.best, np.array(outputs.row(0))


@pytest.fixture
def plain(tiny_path):
    return second_row(engine_of(spec_of(tiny_path, 2, 256)))[1]


def test_paths_that_agree_stay_on(tiny_path, plain, caplog):
    best, row = second_row(engine_of(spec_of(tiny_path, 2, 256, gpu=True)))
    assert best is not None
    assert row == pytest.approx(plain, abs=1e-4)
    assert not [message for message in caplog.messages if "differs" in message]


def test_the_flag_turns_them_off(tiny_path, plain):
    best, row = second_row(engine_of(spec_of(tiny_path, 2, 256, gpu=True, backend_sampling=False)))
    assert best is None
    assert row == pytest.approx(plain, abs=1e-4)


def test_a_wrong_top_k_is_turned_off_with_a_warning(tiny_path, plain, monkeypatch, caplog):
    right, negate = top_k._top_k, top_k.declare_optional("ggml_neg", *[top_k.c_void_p] * 3)
    monkeypatch.setattr(top_k, "_top_k", lambda ctx, rows, k: right(ctx, negate(ctx, rows), k))
    best, row = second_row(engine_of(spec_of(tiny_path, 2, 256, gpu=True)))
    assert best is None
    assert row == pytest.approx(plain, abs=1e-4)
    assert "top-k on the device differs from plain decoding" in caplog.text


def test_a_launch_that_misses_its_tokens_is_turned_off(tiny_path, plain, monkeypatch, caplog):
    monkeypatch.setattr(top_k, "_upload", lambda *_: None)
    best, row = second_row(engine_of(spec_of(tiny_path, 2, 256, gpu=True)))
    assert best is not None
    assert row == pytest.approx(plain, abs=1e-4)
    assert "launched ahead differs from plain decoding" in caplog.text


def test_an_engine_without_the_hooks_decodes_plainly(tiny_path, plain, monkeypatch, caplog):
    monkeypatch.setattr(top_k, "_missing", ["ggml_top_k"])
    best, row = second_row(engine_of(spec_of(tiny_path, 2, 256, gpu=True)))
    assert best is None
    assert row == pytest.approx(plain, abs=1e-4)
    assert "built without top-k on the device" in caplog.text
