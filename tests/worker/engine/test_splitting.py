from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engines import shared_cache_spec
from worker.engine.engine import Engine
from worker.engine.plan import CacheFull, Chunk, Plan
from worker.engine.splitting import split
from worker.settings.model import CacheType, Switch


def chunk(sequence, position, n):
    return Chunk(sequence, position, [sequence + 1] * n, 1)


def sequences(batches):
    return [[each.sequence for each in batch] for batch in batches]


def test_a_prompt_joins_short_streams_and_stays_apart_from_long_ones():
    def step(position):
        return [chunk(0, position, 1), chunk(1, 0, 20), chunk(2, position, 1)]

    assert sequences(split(step(50), 10_000)) == [[0, 2, 1]]
    assert sequences(split(step(500), 10_000)) == [[0, 2], [1]]


@given(
    st.lists(st.tuples(st.integers(0, 500), st.integers(1, 5)), max_size=12), st.integers(0, 9999)
)
def test_each_chunk_is_in_one_batch_with_all_of_its_length(shapes, most_checks):
    chunks = [chunk(sequence, *shape) for sequence, shape in enumerate(shapes)]
    batches = split(chunks, most_checks)
    assert sorted(each for batch in batches for each in batch) == chunks
    lengths = [n for batch in batches for n in {len(each.tokens) for each in batch}]
    assert len(lengths) == len(set(lengths))


@pytest.fixture
def engine(tiny_path):
    """Its cache has 256 cells, of which two sequences hold 100 each."""
    exact = dict.fromkeys(("cache_type_k", "cache_type_v"), CacheType.F32)
    spec = shared_cache_spec(tiny_path, 2, 256, flash_attention=Switch.OFF, **exact)
    engine = Engine(spec, spec.path)
    engine.run(Plan([chunk(0, 0, 100), chunk(1, 0, 100)], ()))
    return engine


def test_a_split_step_gives_each_chunk_its_own_logits(engine):
    chunks = [Chunk(0, 100, list(range(50)), 3), chunk(1, 100, 1)]
    with patch.object(engine, "_decode", wraps=engine._decode) as decode:
        outputs = engine.run(Plan(chunks, ()))
    assert decode.call_count == 2
    for own, rows in zip(chunks, outputs, strict=True):
        engine.cache.truncate(own.sequence, own.position)
        np.testing.assert_allclose(rows, engine.run(Plan([own], ()))[0], atol=1e-3)


def test_a_split_step_that_does_not_fit_leaves_the_cache_as_it_was(engine):
    with pytest.raises(CacheFull):
        engine.run(Plan([chunk(0, 100, 60), chunk(1, 100, 1)], ()))
    assert [len(rows) for rows in engine.run(Plan([chunk(0, 100, 55), chunk(1, 100, 1)], ()))] == [
        1,
        1,
    ]
