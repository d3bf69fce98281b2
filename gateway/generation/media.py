"""The images and sounds of one request, from its body to its tasks.

Each file stands in the text as a marker that no client can guess, so that it passes through any
template. Markers are tokenized with the text, and each task carries the files of its prompt.
"""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from gateway.config.settings import ServerSettings
from gateway.generation.catalog import ServedModel
from gateway.http import limits
from gateway.http.body import run_json_work
from gateway.http.body_memory import Claim
from gateway.http.caller import Caller
from gateway.http.errors import ApiError, invalid
from gateway.media.sources import read_source
from gateway.pool.errors import BadTask
from gateway.pool.stats import Rejection
from protocol.media import Media, MediaSpan, span_ids, spans_in
from protocol.results import MediaInspected
from protocol.tasks import Completion, Embedding, Piece, Rerank, SlotTask
from protocol.tokens import TOKEN_BYTES

ANY_MEDIA = "media"  # the kind of a file whose request does not say if it is image or audio
# On these words, Claude Code takes the attachment out of its history.
DROP_HINTS = {"image": ". Could not process image", "file": ". Could not process PDF"}
_USUAL_MARKER = "<__media__>"  # for clients that do not ask /props
_URL = re.compile(r"\s*(https?|file)://", re.IGNORECASE)
_CONCURRENT_READS = 4  # files of one request
_CACHED_INSPECTIONS = 1024  # inspections, for a history that comes again with every turn


class _MarkedFile(NamedTuple):
    kind: str
    field: str
    source: str | bytes


class RequestMedia:
    """A request's files: marks them in its text, reads them, and attaches them to its tasks."""

    def __init__(
        self, served: ServedModel, caller: Caller, settings: ServerSettings, claim: Claim
    ) -> None:
        self._claim = claim
        self._served = served
        self._caller = caller
        self._settings = settings
        self._marked: list[_MarkedFile] = []
        self._tokens: dict[int, bytes] = {}  # of the files that were read, by index in `_marked`
        self._spans: dict[bytes, tuple[Media, int]] = {}  # by their ids: the file, and which part
        self._n_bytes = 0

    @property
    def has_files(self) -> bool:
        return bool(self._marked)

    @property
    def modalities(self) -> tuple[str, ...]:
        return self._served.info.modalities

    def reads(self, kind: str) -> bool:
        return kind in self.modalities or (kind == ANY_MEDIA and bool(self.modalities))

    def mark(self, kind: str, field: str, source: str | bytes) -> str:
        """Register a file, and return the marker that stands for it in a text."""
        if not self.reads(kind):
            raise unreadable_error(field, kind, self.modalities)
        if len(self._marked) == limits.MEDIA_FILES:
            raise invalid(field, f"the limit is {limits.MEDIA_FILES} images and sounds a request")
        self._marked.append(_MarkedFile(kind, field, source))
        return f"{self._nonce}{len(self._marked) - 1:04}"

    def mark_files_in(self, text: str, field: str, sources: Sequence[str]) -> str:
        """Register the files of llama-server's form, whose text has a public marker for each."""
        marks = [self.mark(ANY_MEDIA, f"{field}[{n}]", each) for n, each in enumerate(sources)]
        marker = self._settings.media_marker
        first, *rest = text.split(marker if marker in text else _USUAL_MARKER)
        if len(rest) != len(marks):
            problem = f"it has {len(marks)} files, and prompt_string has {len(rest)} markers"
            raise invalid(field, f"{problem}; write {marker} for each, which /props also gives")
        return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))

    def has_marker(self, text: str) -> bool:
        return self.has_files and self._nonce in text

    def with_public_markers(self, text: str) -> str:
        """Return a text with the marker that clients know in place of each secret one."""
        if not self._marked:
            return text
        return self._marker.sub(lambda _: self._settings.media_marker, text)

    async def expand_markers(self, prompts: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
        """Replace each marker with its file's tokens. A file that no prompt has is never read."""
        split = [
            [each for piece in prompt for each in self._split_at_markers(piece)]
            for prompt in prompts
        ]
        wanted = {each for prompt in split for each in prompt if isinstance(each, int)}
        limiter = asyncio.Semaphore(_CONCURRENT_READS)
        try:
            async with asyncio.TaskGroup() as reads:
                for index in sorted(wanted - self._tokens.keys()):
                    reads.create_task(self._read_file(index, limiter))
        except ExceptionGroup as errors:  # before Python 3.11.4, except* would wrap it again
            raise errors.exceptions[0] from None
        return [[self._tokens[p] if isinstance(p, int) else p for p in each] for each in split]

    def has_files_of(self, tokens: bytes) -> bool:
        """Return whether it has read the very files that an earlier prompt was made of."""
        spans = (tokens[start * TOKEN_BYTES : end * TOKEN_BYTES] for start, end in spans_in(tokens))
        return all(span in self._spans for span in spans)

    def attach_files(self, task: SlotTask) -> SlotTask:
        """Return the task with the files whose tokens its prompt has."""
        if not (self._spans and isinstance(task, Completion | Embedding | Rerank)):
            return task
        files: dict[bytes, Media] = {}
        for start, end in spans_in(task.tokens):
            file, part = self._spans[task.tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]]
            file = files.get(file.digest, file)
            files[file.digest] = replace(
                file, spans=(*file.spans, MediaSpan(start, end - start, part))
            )
        return replace(task, media=tuple(files.values()))

    @cached_property
    def _nonce(self) -> str:
        """The secret start of every marker. Digits pass every template filter unchanged.

        The lone 9 keeps it from overlapping itself.
        """
        return "9" + "".join(secrets.choice("012345678") for _ in range(24))

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile(self._nonce + r"(\d{4})")

    def _split_at_markers(self, piece: Piece) -> Iterator[Piece | int]:
        """Split a piece into texts and the indexes of the files between them."""
        if not (isinstance(piece, str) and self.has_marker(piece)):
            yield piece
            return
        for place, text in enumerate(self._marker.split(piece)):
            if place % 2 and int(text) < len(self._marked):
                yield int(text)
            elif text:
                yield text

    async def _read_file(self, index: int, limiter: asyncio.Semaphore) -> None:
        kind, field, source = self._marked[index]
        stats = self._served.pool.stats
        try:
            async with limiter:
                data = source if isinstance(source, bytes) else await self._fetch(source)
                self._n_bytes += len(data)
                if self._n_bytes > limits.MEDIA_BYTES:
                    raise ValueError(f"a request's files may hold {limits.MEDIA_BYTES >> 20} MiB")
                digest = await run_json_work(self._caller.name, len(data), lambda: _digest(data))
                file = Media(data, digest)
                inspected = await self._inspect(file)
        except (ValueError, BadTask) as error:
            cause = Rejection.CONTENT if isinstance(error, BadTask) else Rejection.SOURCE
            stats.media_rejections[cause] += 1
            raise invalid(field, str(error) + DROP_HINTS.get(kind, "")) from None
        stats.media_files += 1
        stats.media_bytes += len(data)
        pieces = []
        n_parts = 0
        for piece in inspected.pieces:
            if isinstance(piece, int):
                stats.media_tokens += piece
                piece = span_ids(inspected.projector, digest, n_parts, piece)
                self._spans[piece] = file, n_parts
                n_parts += 1
            pieces.append(piece)
        self._tokens[index] = b"".join(pieces)

    async def _fetch(self, source: str) -> bytes:
        """Read a file. One that the body only names takes memory that the body has not claimed."""
        n_claimed = limits.URL_BYTES if _URL.match(source) else 0
        await self._claim.grow(n_claimed)
        data = await read_source(source, self._settings, self._caller.name)
        self._claim.shrink(max(n_claimed - len(data), 0))
        return data

    async def _inspect(self, file: Media) -> MediaInspected:
        """Have the tokenizer inspect a file, or recall the result. Each salt has its own cache."""
        known = self._served.inspections
        key = self._caller.salt(""), file.digest
        inspected = known.pop(key, None)
        projector = self._served.info.projector
        if not (inspected and projector and inspected.projector == projector.fingerprint):
            inspected = await self._served.pool.tokenizer.inspect(file.data, self._caller.name)
        known[key] = inspected
        if len(known) > _CACHED_INSPECTIONS:
            del known[next(iter(known))]
        return inspected


def unreadable_error(field: str, kind: str, modalities: Sequence[str]) -> ApiError:
    name = "image and audio" if kind == ANY_MEDIA else kind
    reads = " and ".join(["text", *modalities]) if modalities else "only text"
    advice = "" if modalities or kind in ("video", "file") else ", as it has no --mmproj"
    return invalid(field, f"{name} input is not supported; this model reads {reads}{advice}")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
