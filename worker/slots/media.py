"""Encode the media in prompts, beside the loop, and keep the results for the next prompt."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from protocol.media import Media, Span
from worker.engine.plan import Encoded
from worker.engine.projector import Preprocessed, Projector
from worker.media.files import read_file
from worker.scheduling.sequence import Phase, Sequence

log = logging.getLogger(__name__)

_MISCOUNTED = "this worker's projector counts a file's tokens differently"
_KEPT_BYTES = 2**29
_Key = tuple[str, bytes, int]  # a salt, a file's digest and a part


class MediaEncoder:
    """One thread has the projector. Tasks take turns at it, a batch at a time."""

    def __init__(self, projector: Projector) -> None:
        self._projector = projector
        self._thread = ThreadPoolExecutor(1)
        self._kept = OrderedDict[_Key, Encoded]()  # least recently used first
        self._n_bytes, self._lock = 0, threading.Lock()

    def next_for(
        self, sequence: Sequence, media: Iterable[Media]
    ) -> Callable[[], dict[Span, Encoded]] | None:
        """Strike off the spans that are computed, and give the work that the next one needs.

        A prompt holds the rows of only one file at a time.
        """
        spans = sequence.spans
        for span in [span for span in spans if span.end <= sequence.n_computed]:
            del spans[span]
        if not spans or spans[first := next(iter(spans))]:
            return None
        file = next(each for each in media if first in each.spans)
        wanted = [span for span in file.spans if span in spans]
        salt, runs = sequence.key.salt, lambda: sequence.phase is not Phase.CACHED
        return partial(self.encode, file, wanted, salt, runs)

    def encode(
        self, media: Media, spans: Collection[Span], salt: str, wanted: Callable[[], bool]
    ) -> dict[Span, Encoded]:
        """These spans of one file. It stops early once they are no longer `wanted`."""
        parts, started = [*dict.fromkeys(span.part for span in spans)], time.monotonic()
        done: dict[int, Encoded] = {}
        file: list[Preprocessed] = []  # once it is needed
        n_new = 0
        self._recall(salt, media, parts, done)
        while len(done) < len(parts) and wanted():
            n_new += self._thread.submit(self._turn, salt, media, parts, done, file).result()
        if n_new:
            seconds, name = time.monotonic() - started, media.digest.hex()[:12]
            log.debug("encoded %d tokens of the file %s in %.2f s", n_new, name, seconds)
        if any(len(done[s.part].rows) != s.n_cells for s in spans if s.part in done):
            raise ValueError(_MISCOUNTED)
        return {span: done[span.part] for span in spans if span.part in done}

    def _recall(self, salt: str, media: Media, parts: list[int], done: dict[int, Encoded]) -> None:
        with self._lock:
            for part in parts:
                if encoded := self._kept.get(key := (salt, media.digest, part)):
                    self._kept.move_to_end(key)
                    done[part] = encoded

    def _turn(
        self,
        salt: str,
        media: Media,
        parts: list[int],
        done: dict[int, Encoded],
        file: list[Preprocessed],
    ) -> int:
        """Returns the cells that it encoded. Another task may have done some while this waited."""
        self._recall(salt, media, parts, done)
        if not (missing := [part for part in parts if part not in done]):
            return 0
        if not file:
            modalities = self._projector.info.modalities
            file.append(self._projector.preprocess(read_file(media.data, modalities)))
        if max(missing) >= len(file[0].parts):
            raise ValueError(_MISCOUNTED)
        batch = self._projector.encode(file[0], missing)
        with self._lock:
            for part, encoded in zip(missing, batch, strict=False):
                done[part] = self._kept[salt, media.digest, part] = encoded
                self._n_bytes += encoded.rows.nbytes
            while self._n_bytes > _KEPT_BYTES:
                self._n_bytes -= self._kept.popitem(last=False)[1].rows.nbytes
        return sum(len(encoded.rows) for encoded in batch)
