"""Encode the media in prompts, beside the loop."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial

from protocol.media import Media, MediaSpan
from worker.engine.native import EngineError
from worker.engine.plan import Encoded
from worker.engine.projector import Preprocessed, Projector
from worker.kv.encodings import Encodings, SpanKey
from worker.media.files import read_file
from worker.scheduling.sequence import Phase, Sequence

log = logging.getLogger(__name__)

_MISCOUNTED = "this worker's projector counts a file's tokens differently"
_PATIENCE = 20  # times --worker-timeout, for one batch


@dataclass(slots=True)
class _FileWork:
    media: Media
    keys: dict[int, SpanKey]  # by part
    stores: bool  # whether its encodings may be kept
    done: dict[int, Encoded] = field(default_factory=dict)
    preprocessed: Preprocessed | None = None

    @property
    def missing(self) -> list[int]:
        return [part for part in self.keys if part not in self.done]


class MediaEncoder:
    """One thread has the projector. Tasks take turns at it, a batch at a time."""

    def __init__(self, projector: Projector, kept: Encodings, worker_timeout: float) -> None:
        self._projector, self._kept, self.turns = projector, kept, projector.turns
        self._thread = futures.ThreadPoolExecutor(1)
        self._patience, self._busy_since = _PATIENCE * worker_timeout, math.inf

    def next_for(
        self, sequence: Sequence, media: Iterable[Media]
    ) -> Callable[[], dict[MediaSpan, Encoded]] | None:
        """Strike off the spans that are computed, and give the work that the next one needs.

        So a prompt holds the rows of about one file at a time.
        """
        spans = sequence.spans
        for span in [span for span in spans if span.end <= sequence.n_computed]:
            del spans[span]
        if not spans or spans[first := next(iter(spans))]:
            return None
        file = next(each for each in media if first in each.spans)
        wanted = [span for span in file.spans if span in spans]
        salt, runs = sequence.key.salt, lambda: sequence.phase is not Phase.CACHED
        return partial(self.encode, file, wanted, salt, runs, stores=sequence.persists)

    def encode(
        self,
        media: Media,
        spans: Collection[MediaSpan],
        salt: str,
        wanted: Callable[[], bool],
        *,
        stores: bool = True,
    ) -> dict[MediaSpan, Encoded]:
        """These spans of one file. It stops early once they are no longer `wanted`."""
        keys = {span.part: SpanKey(salt, media.digest, span.part) for span in spans}
        work = _FileWork(media, keys, stores)
        self._recall(work)
        while work.missing and wanted():
            turn = self._thread.submit(self._take_turn, work)
            while futures.wait([turn], self._patience / _PATIENCE).not_done:
                if time.monotonic() > self._busy_since + self._patience:
                    raise EngineError(f"the projector has not answered for {self._patience:g} s")
            turn.result()
        done = {span: work.done[span.part] for span in spans if span.part in work.done}
        if any(len(encoded.rows) != span.n_cells for span, encoded in done.items()):
            raise ValueError(_MISCOUNTED)
        return done

    def _recall(self, work: _FileWork) -> None:
        for part in work.missing:
            if encoded := self._kept.get(work.keys[part]):
                work.done[part] = encoded

    def _take_turn(self, work: _FileWork) -> None:
        self._recall(work)  # another task may have had the same file, while this one waited
        if not (missing := work.missing):
            return
        self._busy_since = started = time.monotonic()
        try:
            if not work.preprocessed:
                content = read_file(work.media.data, self._projector.info.modalities)
                work.preprocessed = self._projector.preprocess(content)
            if not 0 <= min(missing) <= max(missing) < len(work.preprocessed.parts):
                raise ValueError(_MISCOUNTED)
            batch = self._projector.encode(work.preprocessed, missing)
        finally:
            self._busy_since = math.inf
        seconds = time.monotonic() - started
        log.debug("encoded %d span(s) in %.3f s", len(batch), seconds)
        for part, encoded in zip(missing, batch, strict=False):
            work.done[part] = encoded
            if work.stores:
                self._kept.put(work.keys[part], encoded, seconds / len(batch))
