"""Time a loaded engine, for the cost model. A slow one is timed on fewer and smaller batches."""

import time
from collections.abc import Callable
from statistics import median

from protocol.costs import Costs
from worker.engine.interface import UPLOAD_TOKENS, Runner, SavedState
from worker.engine.plan import Chunk, Plan

_SIZES = (1, 2, 4, 8, 16, 64, 256, 512)
_ALWAYS = 4  # tokens; batches up to this size are timed however long they take
_SECONDS, _LONGEST = 0.8, 1.2  # no batch is begun after so long, or if it would take so long
_REPEATS, _STEADY_SECONDS = 3, 0.02  # a longer timing is not worth repeating
_DRAFT = 16  # batches up to this size are streams or drafts, with an output for each token
_DEPTH = 2048
_COPIES = 8  # of a context, for timing the reading of cells
_ATTENDING_SHARE = 0.25  # of a hybrid's layers, as a rule

Batches = list[tuple[int, float]]  # tokens and seconds


def calibrate(engine: Runner, n_vocab: int, cell_ratio: float) -> Costs:
    """Measure the costs, and leave the cache empty.

    `cell_ratio` is the least that attending to a cell in every layer costs, as a share of a token.
    """
    calibration = _Calibration(engine, n_vocab)
    batches, reshape, small = calibration.time_batches()
    n, seconds = batches[-1]
    large = calibration.time_a_copy()
    token_bytes = calibration.full_attention_bytes() // n
    capabilities = engine.capabilities
    # Within its window a model attends in all layers, and beyond it only in some.
    beyond_window = min(token_bytes * n / large[0], 1.0) if capabilities.window else 1.0
    least = cell_ratio * seconds / n * (_ATTENDING_SHARE if capabilities.recurrent else 1.0)
    cell = beyond_window * max(least, calibration.time_depth(n, seconds, reshape))
    cell_read = token_bytes * calibration.time_reading() if capabilities.asynchronous else 0.0
    engine.cache.clear(0)
    # A recurrent state is as large for one token as for many, and then all its time is its bytes'.
    (n_small, t_small), (n_large, t_large) = small, large
    copy = min(t_small, t_large) if n_large > 2 * n_small else 0.0
    copy_byte = (t_large - copy) / n_large
    reshape = min(reshape, batches[0][1])  # more is noise, or buffers that grow only once
    # A model with no full attention has only its state's bytes to go by.
    token_bytes = token_bytes or n_large // n
    return Costs(tuple(batches), cell, reshape, copy, copy_byte, token_bytes, cell_read)


class _Calibration:
    """The timings. They run in sequence 0, and each leaves its context there for the next."""

    def __init__(self, engine: Runner, n_vocab: int) -> None:
        self._engine, self._capabilities, self._cache = engine, engine.capabilities, engine.cache
        self._n_vocab = n_vocab

    def time_batches(self) -> tuple[Batches, float, tuple[int, float]]:
        """Return the batches' times, what a new shape adds, and the timing of one token's copy."""
        capabilities, deadline = self._capabilities, time.monotonic() + _SECONDS
        batches: Batches = []
        reshapes, small = [], (0, 0.0)
        # A pass that uploads weights has a large fixed cost, of which smaller ones tell nothing.
        uploading = (1, 4, _DRAFT, UPLOAD_TOKENS - 1, UPLOAD_TOKENS, capabilities.n_ubatch)
        sizes = uploading if capabilities.uploads_weights else _SIZES
        for n in sorted({min(n, capabilities.n_ubatch, capabilities.n_ctx) for n in sizes}):
            optional = n > _ALWAYS and not capabilities.uploads_weights
            if optional and (time.monotonic() > deadline or Costs((*batches,)).step(n) > _LONGEST):
                break
            times = [self._run(n)]
            while len(times) < _REPEATS and (times[-1] < _STEADY_SECONDS or n == 1):
                times.append(self._run(n))
            # CUDA runs a new shape once without a graph, and captures that the second time.
            reshapes.append(sum(seconds - min(times) for seconds in times[:2]))
            begins_uploads = capabilities.uploads_weights and n == UPLOAD_TOKENS
            batches.append(
                (n, min(times) if begins_uploads else _plausible(n, min(times), batches))
            )
            small = self.time_a_copy() if n == 1 else small
        return batches, median(reshapes), small

    def time_a_copy(self) -> tuple[int, float]:
        """Return sequence 0's bytes, and the mean of the ways out and in.

        Blocks reuse their memory. Whole states are mostly too large for that, and go to new pages.
        """
        cache, states, times = self._cache, list[SavedState](), list[float]()
        if in_blocks := self._capabilities.scratch is not None:
            cache.save(0)
        while len(times) < _REPEATS and min(times, default=0.0) < _STEADY_SECONDS:
            out = _timed(lambda: states.append(cache.save(0)))
            times.append((out + _timed(lambda: cache.load(0, states[-1]))) / 2)
            if in_blocks:
                states.clear()
        return cache.size(0), min(times)

    def full_attention_bytes(self) -> int:
        partial = 0 if self._capabilities.rewinds else self._cache.size(0, partial=True)
        return self._cache.size(0) - partial

    def time_depth(self, n: int, seconds: float, reshape: float) -> float:
        """Return a prompt token's time for each cell, or 0 where finding out would take long."""
        if self._capabilities.n_ctx < _DEPTH or seconds * _DEPTH / n >= _SECONDS / 2:
            return 0.0
        positions = range(n, _DEPTH - n + 1, n)
        deeper = [(self._run(n, at) - reshape / 2 - seconds) / (n * at) for at in positions]
        return min(deeper[-2:], default=0.0)

    def time_reading(self) -> float:
        """Return the time that a stream takes for each byte of its context.

        Each stream gets a copy of sequence 0, as cells that they shared would stay in a GPU's L2.
        """
        capabilities, cache = self._capabilities, self._cache
        depth = cache.length(0)
        n_streams = min(
            _COPIES,
            capabilities.n_slots,
            capabilities.n_ubatch,
            capabilities.n_cells // (depth + _REPEATS),
        )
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
            self._time([Chunk(id, depth + step, [id], 1) for id in range(n_streams)])
            for step in range(_REPEATS)
        ]
        for id in range(n_streams):
            self._cache.clear(id)
        return min(times)

    def _run(self, n: int, position: int = 0) -> float:
        if not position:
            self._cache.clear(0)
        tokens = [place * 7919 % self._n_vocab for place in range(n)]  # varied, for experts
        n_outputs = min(n, self._capabilities.n_outputs_each) if n <= _DRAFT else 1
        return self._time([Chunk(0, position, tokens, n_outputs)])

    def _time(self, chunks: list[Chunk]) -> float:
        plan = Plan(chunks, ())
        return _timed(lambda: self._engine.launch(plan)) + _timed(self._engine.collect)


def _plausible(n: int, seconds: float, smaller: Batches) -> float:
    """More tokens take no less time, and no more for each. Anything else is noise."""
    if not smaller:
        return seconds
    m, least = smaller[-1]
    return min(max(seconds, least), least * n / m)


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
