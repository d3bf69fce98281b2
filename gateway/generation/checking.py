"""Checks a finished reply against the parts of its schemas that the grammar could not enforce."""

from collections import defaultdict
from collections.abc import Sequence

import orjson

from gateway.chat.schemas_to_check import ReplySchemas
from gateway.generation.use import ModelUse
from gateway.http.body import run_json_work
from gateway.http.errors import ApiError
from gateway.pool.errors import BadTask
from gateway.pool.request import Job, JobOutput
from protocol.results import Final, StopType


class SchemaViolation(ApiError):
    """The error that takes the place of a reply's end, if the reply does not match its schema."""

    should_retry = True  # another sample may well match

    def __init__(self, message: str, field: str, generated: str) -> None:
        super().__init__(422, message, field, type="schema_violation_error", generated=generated)


class SchemaChecker:
    """Gathers the text of a run's jobs, and checks each text when its job has finished."""

    def __init__(self, schemas: ReplySchemas, use: ModelUse) -> None:
        self._schemas = schemas
        self._use = use
        self._texts: defaultdict[Job, list[str]] = defaultdict(list)

    def record(self, outputs: Sequence[JobOutput]) -> None:
        for output in outputs:
            self._texts[output.job].append(output.text)

    async def check(self, job: Job) -> SchemaViolation | None:
        """Return how a finished job's text breaks its schema, if it does."""
        generated = "".join(self._texts.pop(job))
        final = job.result
        if not isinstance(final, Final) or final.stop_type is StopType.LIMIT:
            return None  # a reply that a limit has cut says so itself
        caller = self._use.caller.name
        tokenizer = self._use.served.pool.tokenizer
        values = await run_json_work(
            caller, len(generated), lambda: self._schemas.find_checks(generated)
        )
        for each in values:
            if final.stop_type is StopType.WORD and not _is_json(each.value):
                continue  # the request's own stop string has cut it short
            try:
                await tokenizer.check_value(each.schema, each.value, caller)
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
