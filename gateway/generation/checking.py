"""Hold back the end of a reply until it is known to match its whole schema."""

from collections import defaultdict
from collections.abc import Callable

import orjson

from gateway.chat.schemas_to_check import ReplySchemas
from gateway.generation.use import ModelUse
from gateway.http.body import json_work
from gateway.http.errors import ApiError
from gateway.pool.errors import BadTask
from gateway.pool.request import JobOutput, Request
from protocol.results import Final, StopType


class SchemaViolation(ApiError):
    should_retry = True  # another draw may well match

    def __init__(self, message: str, field: str, generated: str) -> None:
        super().__init__(422, message, field, type="schema_violation_error", generated=generated)


class CheckedRequest:
    """A request's mailbox. A reply that breaks its schema gives its text, and then an error."""

    def __init__(self, request: Request, schemas: ReplySchemas, use: ModelUse) -> None:
        self._request, self._schemas, self._use = request, schemas, use
        self._texts: defaultdict[int, list[str]] = defaultdict(list)  # by job
        self._violation: SchemaViolation | None = None

    @property
    def on_news(self) -> Callable[[], object] | None:
        return self._request.on_news

    @on_news.setter
    def on_news(self, call: Callable[[], object] | None) -> None:
        self._request.on_news = call

    @property
    def finished(self) -> bool:
        return self._request.finished and self._violation is None

    @property
    def ending(self) -> bool:
        return self._request.ending

    def wake(self) -> None:
        self._request.wake()

    def take(self) -> list[JobOutput]:
        """Only for while no job has ended."""
        return self._recorded(self._request.take())

    async def read(self) -> list[JobOutput]:
        if self._violation:
            raise self._violation
        batch = self._recorded(await self._request.read())
        for news in batch:
            end = news.job.end
            # A reply that a limit has cut says so itself.
            if news.ended and isinstance(end, Final) and end.stop_type is not StopType.LIMIT:
                generated = "".join(self._texts.pop(news.job.index))
                if violation := await self._violation_in(generated, end.stop_type):
                    self._violation = violation
                    news.ended = False
        return batch

    def _recorded(self, batch: list[JobOutput]) -> list[JobOutput]:
        for news in batch:
            self._texts[news.job.index].append(news.text)
        return batch

    async def _violation_in(self, generated: str, stop_type: StopType) -> SchemaViolation | None:
        caller, size = self._use.caller.name, len(generated)
        for each in await json_work(caller, size, lambda: self._schemas.unchecked(generated)):
            if stop_type is StopType.WORD and not _is_json(each.value):
                continue  # the request's own stop string has cut it short
            try:
                await self._use.served.pool.tokenizer.check_value(each.schema, each.value, caller)
            except BadTask as error:
                message = f"{each.what} does not match its schema in {each.field}: {error}"
                return SchemaViolation(message, each.field, generated)
        return None


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True
