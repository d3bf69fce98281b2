"""Stores a new batch piece by piece, so that its size takes no memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from sqlalchemy import Connection

from gateway.http import limits
from gateway.http.body import run_json_work
from gateway.http.errors import ApiError, invalid, without_tracebacks
from gateway.routes.batches.endpoints import ENDPOINTS, MESSAGES
from gateway.routes.batches.requests import NO_CUSTOM_ID, BadLine, read_request
from gateway.routes.batches.results import ResultWriter
from gateway.routes.batches.splitting import RequestText
from gateway.routes.batches.transfer import staging
from gateway.routes.call import Call
from gateway.store import batches, batches_lines, files
from gateway.store.batches import Batch
from gateway.store.batches_lines import NewLine

WINDOW_SECONDS = 24 * 3600
_LINES_A_WRITE = 500

Splitter = Callable[[bytes], list[RequestText]]


class Intake:
    """Checks and stores the lines of one new batch. A bad line gets its result at once."""

    def __init__(self, call: Call, batch: Batch, kind: str, max_lines: int) -> None:
        self._call = call
        self._store = call.service.store
        self._batch = batch
        self._kind = kind
        self._max_lines = max_lines
        self._n_lines = 0
        self._n_arriving = 0  # bytes that are claimed for a line that is not whole yet

    async def run(self, blocks: AsyncIterator[bytes], split: Splitter) -> Batch:
        """Store all lines, and start the batch. After any error, nothing of it is left."""
        batch = self._batch
        stage = partial(batches.stage, batch=batch, owner=self._call.caller.owner)
        async with staging(self._call, [batch.id, *batch.file_ids], stage):
            async for block in blocks:
                await self._add_block(block, split)
            await self._add_block(b"", split)
            if not self._n_lines:
                raise ApiError(400, "the batch has no requests")
            start = partial(batches.start, id=batch.id, kind=self._kind, n_lines=self._n_lines)
            return await self._store.write_in_time(start)

    async def _add_block(self, block: bytes, split: Splitter) -> None:
        texts = await asyncio.to_thread(split, block)
        self._n_lines += len(texts)
        if self._n_lines > self._max_lines:
            raise ApiError(400, f"the batch is over the limit of {self._max_lines} requests")
        if not texts:  # a long line is still arriving
            await self._claim_arriving(len(block))
            await self._store.write(partial(self._write, new=[], bad=[]))
            return
        for start in range(0, len(texts), _LINES_A_WRITE):
            await self._add_texts(texts[start : start + _LINES_A_WRITE])
        self._call.claim.shrink(self._n_arriving)
        self._n_arriving = 0

    async def _claim_arriving(self, n_bytes: int) -> None:
        if self._n_arriving <= limits.BODY_BYTES:  # the splitter keeps no more
            await self._call.claim.grow(n_bytes)
            self._n_arriving += n_bytes

    async def _add_texts(self, texts: Sequence[RequestText]) -> None:
        call = self._call
        endpoint = self._batch.endpoint
        n_bytes = sum(len(each.text) for each in texts)
        await call.claim.grow(2 * n_bytes)
        lines = await run_json_work(
            call.caller.name, n_bytes, lambda: [read_request(text, endpoint) for text in texts]
        )
        new = []
        bad = [line for line in lines if isinstance(line, BadLine)]
        models: dict[str, str] = {}
        for line in lines:
            if isinstance(line, BadLine):
                continue
            try:
                if line.model not in models:
                    models[line.model] = self._find_model(line.model)
                new.append(line._replace(model=models[line.model]))
            except ApiError as error:
                if error.status == 503:  # it is not the line's fault
                    raise
                bad.append(BadLine(line.number, line.custom_id, without_tracebacks(error)))
        await self._store.write(partial(self._write, new=new, bad=bad))
        call.claim.shrink(2 * n_bytes)

    def _find_model(self, name: str) -> str:
        work = ENDPOINTS[self._batch.endpoint].work
        return self._call.service.catalog.find(self._call.caller, name, work).name

    def _write(self, connection: Connection, new: list[NewLine], bad: list[BadLine]) -> None:
        batch = self._batch
        repeated = invalid("custom_id", "an earlier request has the same one")
        duplicates = batches_lines.add(connection, batch.id, new)
        bad = bad + [BadLine(line.number, line.custom_id, repeated) for line in duplicates]
        results = []
        for number, custom_id, error in bad:
            # Anthropic's results have no numbers, so only a custom_id of its own names a request.
            if batch.endpoint == MESSAGES and (custom_id == NO_CUSTOM_ID or error is repeated):
                raise invalid(f"requests[{number - 1}]", error.message)
            error.request_id = self._call.id
            results.append(ResultWriter(batch.endpoint, number, custom_id).failure(error))
        batches.add_results(connection, batch, results)
        files.check_room(connection, 0, self._call.settings.store_mib)
