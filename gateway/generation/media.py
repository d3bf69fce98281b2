"""The images and sounds of one request, from its parts to its tasks.

Each stands in the text as a marker that no client can guess, so that it passes through any
template. Markers become tokens as the text does, and a task takes along the files that it has.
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
from gateway.http.body import json_work
from gateway.http.body_memory import Claim
from gateway.http.caller import Caller
from gateway.http.errors import ApiError, invalid
from gateway.media.sources import read_source
from gateway.pool.errors import BadTask
from gateway.pool.stats import Rejection
from protocol.media import Media, MediaSpan, span_ids, spans_in
from protocol.results import Inspected
from protocol.tasks import Completion, Embedding, Piece, Rerank, SlotTask
from protocol.tokens import TOKEN_BYTES

ANY_MEDIA = "media"  # the kind of a file that is told only by its bytes
# On these words, Claude Code takes the attachment out of its history.
HEALING = {"image": ". Could not process image", "file": ". Could not process PDF"}
_USUAL_MARKER = "<__media__>"  # for clients that do not ask /props
_URL = re.compile(r"\s*(https?|file)://", re.IGNORECASE)
_AT_ONCE = 4  # files of one request
_REMEMBERED = 1024  # inspections, for a history that comes again with every turn


class _Marked(NamedTuple):
    kind: str
    field: str
    source: str | bytes


class RequestMedia:
    def __init__(
        self, served: ServedModel, caller: Caller, settings: ServerSettings, claim: Claim
    ) -> None:
        self._claim = claim
        self._served, self._caller, self._settings = served, caller, settings
        self._marked: list[_Marked] = []
        self._tokens: dict[int, bytes] = {}  # of those that are read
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
        """What stands for the file in a text."""
        if not self.reads(kind):
            raise unreadable(field, kind, self.modalities)
        if len(self._marked) == limits.MEDIA_FILES:
            raise invalid(field, f"the limit is {limits.MEDIA_FILES} images and sounds a request")
        self._marked.append(_Marked(kind, field, source))
        return f"{self._nonce}{len(self._marked) - 1:04}"

    def mark_in(self, text: str, field: str, sources: Sequence[str]) -> str:
        """llama-server's own form: a text that has the server's marker for each file."""
        marks = [self.mark(ANY_MEDIA, f"{field}[{n}]", each) for n, each in enumerate(sources)]
        marker = self._settings.media_marker
        first, *rest = text.split(marker if marker in text else _USUAL_MARKER)
        if len(rest) != len(marks):
            problem = f"it has {len(marks)} files, and prompt_string has {len(rest)} markers"
            raise invalid(field, f"{problem}; write {marker} for each, which /props also gives")
        return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))

    def is_in(self, text: str) -> bool:
        return self.has_files and self._nonce in text

    def shown(self, text: str) -> str:
        """With the marker that clients know."""
        return (
            self._marker.sub(lambda _: self._settings.media_marker, text) if self._marked else text
        )

    async def expanded(self, prompts: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
        """With each marker's tokens in its place. A file that no prompt has is never read."""
        split = [[each for piece in prompt for each in self._split(piece)] for prompt in prompts]
        wanted = {each for prompt in split for each in prompt if isinstance(each, int)}
        turns = asyncio.Semaphore(_AT_ONCE)
        try:
            async with asyncio.TaskGroup() as reads:
                for index in sorted(wanted - self._tokens.keys()):
                    reads.create_task(self._read(index, turns))
        except ExceptionGroup as errors:  # before Python 3.11.4, except* would wrap it again
            raise errors.exceptions[0] from None
        return [[self._tokens[p] if isinstance(p, int) else p for p in own] for own in split]

    def attached(self, task: SlotTask) -> SlotTask:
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
        """Digits pass every filter unchanged. The lone 9 keeps it from overlapping itself."""
        return "9" + "".join(secrets.choice("012345678") for _ in range(24))

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile(self._nonce + r"(\d{4})")

    def _split(self, piece: Piece) -> Iterator[Piece | int]:
        if not (isinstance(piece, str) and self.is_in(piece)):
            yield piece
            return
        for place, text in enumerate(self._marker.split(piece)):
            if place % 2 and int(text) < len(self._marked):
                yield int(text)
            elif text:
                yield text

    async def _read(self, index: int, turns: asyncio.Semaphore) -> None:
        kind, field, source = self._marked[index]
        stats = self._served.pool.stats
        try:
            async with turns:
                data = source if isinstance(source, bytes) else await self._fetched(source)
                self._n_bytes += len(data)
                if self._n_bytes > limits.MEDIA_BYTES:
                    raise ValueError(f"a request's files may hold {limits.MEDIA_BYTES >> 20} MiB")
                digest = await json_work(self._caller.name, len(data), lambda: _digest(data))
                inspected = await self._inspected(file := Media(data, digest))
        except (ValueError, BadTask) as error:
            cause = Rejection.CONTENT if isinstance(error, BadTask) else Rejection.SOURCE
            stats.media_rejections[cause] += 1
            raise invalid(field, str(error) + HEALING.get(kind, "")) from None
        stats.media_files += 1
        stats.media_bytes += len(data)
        pieces, n_parts = [], 0
        for piece in inspected.pieces:
            if isinstance(piece, int):
                stats.media_tokens += piece
                piece = span_ids(inspected.projector, digest, n_parts, piece)
                self._spans[piece], n_parts = (file, n_parts), n_parts + 1
            pieces.append(piece)
        self._tokens[index] = b"".join(pieces)

    async def _fetched(self, source: str) -> bytes:
        """Read a file. One that the body only names takes memory that the body has not claimed."""
        n_claimed = limits.URL_BYTES if _URL.match(source) else 0
        await self._claim.grow(n_claimed)
        data = await read_source(source, self._settings, self._caller.name)
        self._claim.shrink(max(n_claimed - len(data), 0))
        return data

    async def _inspected(self, file: Media) -> Inspected:
        """Callers that share no caches do not share this one either."""
        known, key = self._served.inspections, (self._caller.salt(""), file.digest)
        inspected, projector = known.pop(key, None), self._served.info.projector
        if not (inspected and projector and inspected.projector == projector.fingerprint):
            inspected = await self._served.pool.tokenizer.inspect(file.data, self._caller.name)
        known[key] = inspected
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        return inspected


def unreadable(field: str, kind: str, modalities: Sequence[str]) -> ApiError:
    name = "image and audio" if kind == ANY_MEDIA else kind
    reads = " and ".join(["text", *modalities]) if modalities else "only text"
    advice = "" if modalities or kind in ("video", "file") else ", as it has no --mmproj"
    return invalid(field, f"{name} input is not supported; this model reads {reads}{advice}")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
