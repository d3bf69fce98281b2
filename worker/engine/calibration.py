"""Time a loaded engine, for the cost model. A slow one is timed on fewer and smaller batches."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from protocol.costs import Costs
from worker.engine.interface import UPLOAD_TOKENS, Runner, SavedState
from worker.engine.plan import Chunk, Plan

_BATCH_SIZES = (1, 2, 4, 8, 16, 64, 256, 512)
_ALWAYS_TIMED = 4  # tokens; batches up to this size are timed however long they take
_BUDGET_SECONDS = 0.8  # no larger batch is begun after so long
_MAX_BATCH_SECONDS = 1.2  # nor one that would take longer than this
_REPEATS = 3
_STEADY_SECONDS = 0.02  # a longer timing is not worth repeating
_DRAFT_TOKENS = 16  # batches up to this size are streams or drafts, with an output for each token
_DEPTH = 2048  # the context at which attention is timed
_N_READERS = 8  # streams, for timing the reading of cells
_ATTENDING_SHARE = 0.25  # of a hybrid's layers, as a rule

BatchTimes = list[tuple[int, float]]  # tokens and seconds


class _CopyTime(NamedTuple):
    n_bytes: int
    seconds: float


def calibrate(engine: Runner, n_vocab: int, cell_ratio: float) -> Costs:
    """Measure the costs, and leave the cache empty.

    `cell_ratio` is the least that attending to a cell in every layer costs, as a share of a token.
    """
    capabilities = engine.capabilities
    timer = _Timer(engine, n_vocab)
    batches, reshape, small = timer.time_batches()
    n, seconds = batches[-1]
    large = timer.time_copy()
    token_bytes = timer.full_attention_bytes() // n

    min_cell = cell_ratio * seconds / n
    if capabilities.recurrent:
        min_cell *= _ATTENDING_SHARE
    cell = max(min_cell, timer.time_attention(n, seconds, reshape))
    if capabilities.window:  # within it a model attends in all layers, and beyond it only in some
        cell *= min(token_bytes * n / large.n_bytes, 1.0)
    cell_read = token_bytes * timer.time_reading() if capabilities.asynchronous else 0.0
    engine.cache.clear(0)

    # A recurrent state is as large for one token as for many. Then all its time counts by the byte.
    copy = min(small.seconds, large.seconds) if large.n_bytes > 2 * small.n_bytes else 0.0
    copy_byte = (large.seconds - copy) / large.n_bytes
    reshape = min(reshape, batches[0][1])  # more is noise, or buffers that grow only once
    # A model with no full attention has only its state's bytes to go by.
    token_bytes = token_bytes or large.n_bytes // n
    return Costs(tuple(batches), cell, reshape, copy, copy_byte, token_bytes, cell_read)


class _Timer:
    """The timings. They run in sequence 0, and each leaves its context there for the next."""

    def __init__(self, engine: Runner, n_vocab: int) -> None:
        self._engine = engine
        self._capabilities = engine.capabilities
        self._cache = engine.cache
        self._n_vocab = n_vocab

    def time_batches(self) -> tuple[BatchTimes, float, _CopyTime]:
        """Return the batches' times, what a new shape adds, and the timing of one token's copy."""
        capabilities = self._capabilities
        uploads = capabilities.uploads_weights
        deadline = time.monotonic() + _BUDGET_SECONDS
        batches: BatchTimes = []
        reshapes = []
        small = _CopyTime(0, 0.0)
        # A pass that uploads weights has a large fixed cost, of which smaller ones tell nothing.
        upload_sizes = 1, 4, _DRAFT_TOKENS, UPLOAD_TOKENS - 1, UPLOAD_TOKENS, capabilities.n_ubatch
        sizes = upload_sizes if uploads else _BATCH_SIZES
        for n in sorted({min(n, capabilities.n_ubatch, capabilities.n_ctx) for n in sizes}):
            if n > _ALWAYS_TIMED and not uploads:
                expected = Costs(tuple(batches)).step(n)
                if time.monotonic() > deadline or expected > _MAX_BATCH_SECONDS:
                    break
            times = [self._time_chunk(n)]
            while len(times) < _REPEATS and (times[-1] < _STEADY_SECONDS or n == 1):
                times.append(self._time_chunk(n))
            best = min(times)
            # CUDA runs a new shape once without a graph, and captures that the second time.
            reshapes.append(sum(seconds - best for seconds in times[:2]))
            if batches and not (uploads and n == UPLOAD_TOKENS):
                # More tokens take no less time, and no more for each. Anything else is noise.
                n_before, seconds_before = batches[-1]
                best = min(max(best, seconds_before), seconds_before * n / n_before)
            batches.append((n, best))
            if n == 1:
                small = self.time_copy()
        return batches, median(reshapes), small

    def time_copy(self) -> _CopyTime:
        """Time a copy of sequence 0, as the mean of a save and a load.

        Blocks reuse their memory. Whole states are mostly too large for that, and go to new pages.
        """
        cache = self._cache
        states: list[SavedState] = []
        times: list[float] = []
        in_blocks = self._capabilities.scratch is not None
        if in_blocks:
            cache.save(0)
        while len(times) < _REPEATS and min(times, default=0.0) < _STEADY_SECONDS:
            saving = _time_call(lambda: states.append(cache.save(0)))
            loading = _time_call(lambda: cache.load(0, states[-1]))
            times.append((saving + loading) / 2)
            if in_blocks:
                states.clear()
        return _CopyTime(cache.size(0), min(times))

    def full_attention_bytes(self) -> int:
        partial = 0 if self._capabilities.rewinds else self._cache.size(0, partial=True)
        return self._cache.size(0) - partial

    def time_attention(self, n: int, seconds: float, reshape: float) -> float:
        """Return a prompt token's time for each cell, or 0 where finding out would take long.

        A batch of `n` tokens takes `seconds` with no context.
        """
        if self._capabilities.n_ctx < _DEPTH or seconds * _DEPTH / n >= _BUDGET_SECONDS / 2:
            return 0.0
        positions = range(n, _DEPTH - n + 1, n)
        times = [(self._time_chunk(n, at) - reshape / 2 - seconds) / (n * at) for at in positions]
        return min(times[-2:], default=0.0)

    def time_reading(self) -> float:
        """Return the time that a stream takes for each byte of its context.

        Each stream gets a copy of sequence 0, as cells that they shared would stay in a GPU's L2.
        """
        capabilities = self._capabilities
        cache = self._cache
        depth = cache.length(0)
        n_fitting = capabilities.n_cells // (depth + _REPEATS)
        n_streams = min(_N_READERS, capabilities.n_slots, capabilities.n_ubatch, n_fitting)
        n_bytes = self.full_attention_bytes() if capabilities.recurrent else cache.size(0)
        if not n_streams or not n_bytes or depth + _REPEATS > capabilities.n_ctx:
            return 0.0
        state = cache.save(0)
        for id in range(1, n_streams):
            cache.load(id, state)
        deep = self._time_streams(n_streams, depth)
        return max(deep - self._time_streams(n_streams, 0), 0.0) / (n_streams * n_bytes)

    def _time_streams(self, n_streams: int, depth: int) -> float:
        """Time a step of one token each, and then empty the sequences."""
        times = [
            self._time_step([Chunk(id, depth + step, [id], 1) for id in range(n_streams)])
            for step in range(_REPEATS)
        ]
        for id in range(n_streams):
            self._cache.clear(id)
        return min(times)

    def _time_chunk(self, n: int, position: int = 0) -> float:
        if position == 0:
            self._cache.clear(0)
        tokens = [index * 7919 % self._n_vocab for index in range(n)]  # varied, for experts
        n_outputs = min(n, self._capabilities.n_outputs_each) if n <= _DRAFT_TOKENS else 1
        return self._time_step([Chunk(0, position, tokens, n_outputs)])

    def _time_step(self, chunks: list[Chunk]) -> float:
        plan = Plan(chunks, ())
        return _time_call(lambda: self._engine.launch(plan)) + _time_call(self._engine.collect)


def _time_call(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
