"""Encode the images and audio in prompts with the projector, on a thread beside the loop."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial

from protocol.launch.engine import EngineError
from protocol.media import Media, MediaSpan
from worker.engine.plan import SpanEmbeddings
from worker.engine.projector import Preprocessed, Projector
from worker.kv.encodings import Encodings, SpanKey
from worker.media.files import read_file
from worker.scheduling.sequence import Phase, Sequence

log = logging.getLogger(__name__)

_MISCOUNTED = "this worker's projector counts a file's tokens differently"
_TIMEOUT_FACTOR = 20  # one batch may take this many times --worker-timeout


@dataclass(slots=True)
class _FileWork:
    """The progress of encoding one file, whose spans are numbered by `part`."""

    media: Media
    keys: dict[int, SpanKey]  # by part
    stores: bool  # whether its encodings may be cached
    done: dict[int, SpanEmbeddings] = field(default_factory=dict)
    preprocessed: Preprocessed | None = None

    @property
    def missing(self) -> list[int]:
        return [part for part in self.keys if part not in self.done]


class MediaEncoder:
    """Encodes the spans that no cache has. Tasks share its one thread, a batch at a time."""

    def __init__(self, projector: Projector, cache: Encodings, worker_timeout: float) -> None:
        self._projector = projector
        self._cache = cache
        self.turns = projector.turns
        self._thread = futures.ThreadPoolExecutor(1)
        self._poll_seconds = worker_timeout
        self._timeout = _TIMEOUT_FACTOR * worker_timeout
        self._deadline = math.inf  # of the batch that is being encoded

    def next_work(
        self, sequence: Sequence, media: Iterable[Media]
    ) -> Callable[[], dict[MediaSpan, SpanEmbeddings]] | None:
        """Drop a sequence's computed spans. Return a call that encodes the next, if it needs one.

        So a prompt holds the rows of about one file at a time.
        """
        spans = sequence.spans
        for span in [span for span in spans if span.end <= sequence.n_computed]:
            del spans[span]
        first = next(iter(spans), None)
        if first is None or spans[first] is not None:
            return None
        file = next(each for each in media if first in each.spans)
        return partial(
            self.encode,
            file,
            [span for span in file.spans if span in spans],
            sequence.key.salt,
            is_wanted=lambda: sequence.phase is not Phase.CACHED,
            stores=sequence.persists,
        )

    def encode(
        self,
        media: Media,
        spans: Collection[MediaSpan],
        salt: str,
        is_wanted: Callable[[], bool],
        *,
        stores: bool = True,
    ) -> dict[MediaSpan, SpanEmbeddings]:
        """Encode some spans of one file, and wait for them. Stop early unless `is_wanted`."""
        keys = {span.part: SpanKey(salt, media.digest, span.part) for span in spans}
        work = _FileWork(media, keys, stores)
        self._read_cache(work)
        while work.missing and is_wanted():
            future = self._thread.submit(self._encode_batch, work)
            while futures.wait([future], self._poll_seconds).not_done:
                if time.monotonic() > self._deadline:
                    raise EngineError(f"the projector has not answered for {self._timeout:g} s")
            future.result()
        done = {span: work.done[span.part] for span in spans if span.part in work.done}
        if any(len(encoded.rows) != span.n_cells for span, encoded in done.items()):
            raise ValueError(_MISCOUNTED)
        return done

    def _read_cache(self, work: _FileWork) -> None:
        for part in work.missing:
            if encoded := self._cache.get(work.keys[part]):
                work.done[part] = encoded

    def _encode_batch(self, work: _FileWork) -> None:
        self._read_cache(work)  # another task may have encoded the same file meanwhile
        missing = work.missing
        if not missing:
            return
        started = time.monotonic()
        self._deadline = started + self._timeout
        try:
            if not work.preprocessed:
                content = read_file(work.media.data, self._projector.info.modalities)
                work.preprocessed = self._projector.preprocess(content)
            if not 0 <= min(missing) <= max(missing) < len(work.preprocessed.parts):
                raise ValueError(_MISCOUNTED)
            batch = self._projector.encode(work.preprocessed, missing)
        finally:
            self._deadline = math.inf
        seconds = time.monotonic() - started
        log.debug("encoded %d span(s) in %.3f s", len(batch), seconds)
        for part, encoded in zip(missing, batch, strict=False):
            work.done[part] = encoded
            if work.stores:
                self._cache.put(work.keys[part], encoded, seconds / len(batch))
