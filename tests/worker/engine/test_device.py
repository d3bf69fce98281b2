"""The engine on a simulated GPU, and what we assume of llama.cpp's structures there."""

import numpy as np
import pytest

from tests.engines import engine_of, spec_of
from tests.tiny import tiny_model
from worker.engine.engine import Engine
from worker.engine.interface import N_CANDIDATES
from worker.engine.library import llama_cpp
from worker.engine.plan import Chunk, Plan

PLAN = Plan(
    [Chunk(0, 0, [1, 2, 3], 2), Chunk(1, 0, [4], 1, n_padding=2), Chunk(2, 0, [5] * 3, 0)], ()
)


def rows_of(engine):
    engine.launch(PLAN)
    outputs = engine.collect()
    return outputs, np.array([outputs.row(row) for row in range(3)])


def test_the_devices_candidates_are_the_best_of_each_row_that_a_cpu_computes(tiny_path):
    _, wanted = rows_of(engine_of(spec_of(tiny_path, 3, 256)))
    outputs, rows = rows_of(engine_of(spec_of(tiny_path, 3, 256, gpu=True)))
    assert rows == pytest.approx(wanted, abs=1e-4)
    ids, logits = outputs.best
    assert (np.take_along_axis(rows, ids, 1) == logits).all()
    assert (np.sort(logits) == np.sort(rows)[:, -N_CANDIDATES:]).all()


def test_a_read_from_the_device_before_a_synchronisation_gets_nonsense(tiny_path, monkeypatch):
    engine = engine_of(spec_of(tiny_path, 3, 256, gpu=True))
    monkeypatch.setattr(llama_cpp, "llama_synchronize", lambda _: None)
    outputs, rows = rows_of(engine)
    assert np.isnan(rows).all()
    assert np.isnan(outputs.best[1]).all()


def test_a_download_lands_only_at_a_synchronisation(tiny_path):
    engine = Engine(spec := spec_of(tiny_path, 3, 256, gpu=True), spec.path, drafts=True)
    outputs, _ = rows_of(engine)
    engine.launch(Plan([Chunk(0, 3, [7], 1)], ()))
    assert np.isnan(outputs.row(0)).all()
    assert np.isfinite(engine.collect().row(0)).all()


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "gemma2"])
def test_tokens_given_at_the_last_moment_count_as_any_others(tmp_path, architecture):
    """The steps cross several rebuilds of the graph, as the cache fills."""
    path = tiny_model(tmp_path / "m.gguf", architecture=architecture)

    def run(repeats):
        engine, seen = engine_of(spec_of(path, 8, 256, gpu=True)), []

        def pick(outputs):
            seen.append([outputs.row(5), np.sort(outputs.best[1]).ravel()])
            return [int(outputs.row(n).argmax()) for n in range(7)]

        engine.launch(Plan([Chunk(id, 0, [id], 1) for id in range(1, 8)], ()))
        for position in range(1, 100):
            if repeats:
                engine.launch_ahead(
                    Plan([Chunk(id, position, [0], 1) for id in range(1, 8)], ()), pick
                )
            else:
                tokens = enumerate(pick(engine.collect()), 1)
                engine.launch(Plan([Chunk(id, position, [token], 1) for id, token in tokens], ()))
        return np.array([np.concatenate(step) for step in seen])

    assert run(repeats=True) == pytest.approx(run(repeats=False), abs=1e-5)


def test_an_error_in_picking_is_not_lost_inside_llama_cpp(tiny_path):
    engine = engine_of(spec_of(tiny_path, 1, 256, gpu=True))
    engine.launch(Plan([Chunk(0, 0, [1], 1)], ()))
    with pytest.raises(ZeroDivisionError):
        engine.launch_ahead(Plan([Chunk(0, 1, [0], 1)], ()), lambda _: [1 // 0])


@pytest.mark.parametrize("gpu", [False, True])
def test_calibration_gives_plausible_costs_and_leaves_the_cache_empty(tiny_path, gpu):
    engine = engine_of(spec_of(tiny_path, 2, 256, gpu=gpu))
    costs = engine.calibrate()
    seconds = [costs.step(n) for n in range(1, 200)]
    assert seconds == sorted(seconds)
    assert min(costs.cell, costs.prompt_token, costs.copy_seconds(10**6)) > 0
    assert engine.cache.length(0) == 0
