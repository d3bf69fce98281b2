"""The engine on a simulated GPU, and what we assume of llama.cpp's structures there."""

from ctypes import c_int, c_int64, c_size_t, c_void_p

import llama_cpp
import numpy as np
import pytest

from tests.engines import engine_of, spec_of
from worker.engine import top_k
from worker.engine.devices import scratch_context
from worker.engine.engine import Engine
from worker.engine.interface import N_CANDIDATES
from worker.engine.native import ggml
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


def test_ggmls_tensors_are_laid_out_as_we_read_them():
    with scratch_context() as context:
        matrix = ggml("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)(
            context, 0, 7, 5
        )
        padded = ggml("pad", c_void_p, c_void_p, c_void_p, *[c_int] * 4)(
            context, matrix, 0, 1, 0, 0
        )
        row = ggml("view_1d", c_void_p, c_void_p, c_void_p, c_int64, c_size_t)(
            context, padded, 7, 0
        )
        read = top_k.GgmlTensor.from_address
        assert (read(row).view_src, read(padded).src[0], read(matrix).ne[:2]) == (
            padded,
            matrix,
            [7, 5],
        )


@pytest.mark.parametrize("gpu", [False, True])
def test_calibration_gives_plausible_costs_and_leaves_the_cache_empty(tiny_path, gpu):
    engine = engine_of(spec_of(tiny_path, 2, 256, gpu=gpu))
    costs = engine.calibrate()
    seconds = [costs.step(n) for n in range(1, 200)]
    assert seconds == sorted(seconds)
    assert min(costs.cell, costs.prompt_token, costs.copying(10**6)) > 0
    assert engine.cache.length(0) == 0
