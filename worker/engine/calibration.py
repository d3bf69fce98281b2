"""Time a loaded engine, for the cost model. A slow one is timed on fewer and smaller batches."""

import time
from collections.abc import Callable
from statistics import median

from protocol.costs import Costs
from worker.engine.interface import Runner, SavedState
from worker.engine.plan import Chunk, Plan

_SIZES = (1, 2, 4, 8, 16, 64, 256, 512)
_ALWAYS = 4  # tokens; batches up to this size are timed however long they take
_SECONDS, _LONGEST = 0.8, 1.2  # no batch is begun after so long, or if it would take so long
_REPEATS, _STEADY_SECONDS = 3, 0.02  # a longer timing is not worth repeating
_DRAFT = 16  # batches up to this size are streams or drafts, with an output for each token
_DEPTH = 2048


def calibrate(engine: Runner, n_vocab: int, cell_ratio: float) -> Costs:
    """`cell_ratio` is the least that attending to a cell can cost, as a share of a token."""
    can, cache, deadline = engine.capabilities, engine.cache, time.monotonic() + _SECONDS

    def run(n: int, position: int = 0) -> float:
        if not position:
            cache.clear(0)
        tokens = [place * 7919 % n_vocab for place in range(n)]  # varied, for a model's experts
        plan = Plan(
            [Chunk(0, position, tokens, min(n, can.n_outputs_each) if n <= _DRAFT else 1)], ()
        )
        return _timed(lambda: engine.launch(plan)) + _timed(engine.collect)

    batches: list[tuple[int, float]] = []
    reshapes, small = [], (0, 0.0)
    for n in sorted({min(n, can.n_ubatch, can.n_ctx) for n in _SIZES}):
        if n > _ALWAYS and (time.monotonic() > deadline or Costs((*batches,)).step(n) > _LONGEST):
            break
        times = [run(n)]
        while len(times) < _REPEATS and (times[-1] < _STEADY_SECONDS or n == 1):
            times.append(run(n))
        reshapes.append(times[0] - min(times))
        batches.append((n, _plausible(n, min(times), batches)))
        small = _time_a_copy(engine) if n == 1 else small
    (n, seconds), large = batches[-1], _time_a_copy(engine)
    cell = cell_ratio * seconds / n
    if can.n_ctx >= _DEPTH and seconds * _DEPTH / n < _SECONDS / 2:
        reshape = median(reshapes)
        deeper = [(run(n, at) - reshape - seconds) / (n * at) for at in range(n, _DEPTH - n + 1, n)]
        cell = max(cell, min(deeper[-2:]))
    cache.clear(0)
    # A recurrent state is as large for one token as for many, and then all its time is its bytes'.
    (n_small, t_small), (n_large, t_large) = small, large
    copy = min(t_small, t_large) if n_large > 2 * n_small else 0.0
    copy_byte = (t_large - copy) / n_large
    reshape = min(median(reshapes), batches[0][1])  # more is noise, or buffers that grow only once
    return Costs(tuple(batches), cell, reshape, copy, copy_byte, n_large // n)


def _plausible(n: int, seconds: float, smaller: list[tuple[int, float]]) -> float:
    """More tokens take no less time, and no more for each. Anything else is noise."""
    if not smaller:
        return seconds
    m, least = smaller[-1]
    return min(max(seconds, least), least * n / m)


def _time_a_copy(engine: Runner) -> tuple[int, float]:
    """Sequence 0's bytes, and the mean of the ways out and in.

    Blocks reuse their memory. Whole states are mostly too large for that, and go to new pages.
    """
    cache, states, times = engine.cache, list[SavedState](), list[float]()
    if in_blocks := engine.capabilities.scratch is not None:
        cache.save(0)
    while len(times) < _REPEATS and min(times, default=0.0) < _STEADY_SECONDS:
        out = _timed(lambda: states.append(cache.save(0)))
        times.append((out + _timed(lambda: cache.load(0, states[-1]))) / 2)
        if in_blocks:
            states.clear()
    return cache.size(0), min(times)


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
