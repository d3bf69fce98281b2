"""One request's use of one model. All that it asks of the tokenizer and the workers passes here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from gateway.config.settings import ServerSettings
from gateway.generation.catalog import ServedModel
from gateway.generation.media import RequestMedia
from gateway.http import limits
from gateway.http.body_memory import Claim
from gateway.http.caller import Caller
from gateway.pool.errors import BadTask
from gateway.pool.load_queue import ModelLease
from gateway.pool.queue import Ticket
from gateway.pool.request import Job, Request
from gateway.pool.shares import Tenant
from protocol.tasks import Piece, SlotTask, SpecialTokenMode


class ModelUse:
    def __init__(
        self,
        served: ServedModel,
        caller: Caller,
        settings: ServerSettings,
        claim: Claim,
        record_usage: Callable[[Sequence[Job]], None],
    ) -> None:
        self.served, self.caller = served, caller
        self.media = RequestMedia(served, caller, settings, claim)
        self.jobs: list[Job] = []
        self._record_usage = record_usage
        self._resources = ExitStack()
        self._ticket: Ticket | None = None
        self._sound = "", ""  # the last grammar and guide to pass

    def visit(self) -> ModelLease:
        """Keep the model loaded, or ask for it, until `close`."""
        return self._resources.enter_context(self.served.pool.visit())

    def admit(self, user: str) -> None:
        """Take a place in the model's queue, until `close`."""
        self._resources.callback(self._record_usage, self.jobs)
        tenant = Tenant(self.caller.name, user, self.caller.weight, self.caller.priority)
        self._ticket = self._resources.enter_context(self.served.pool.admit(tenant))

    def hand_over(self) -> ExitStack:
        """Return all that `close` would release, for a new owner to close."""
        return self._resources.pop_all()

    def close(self) -> None:
        """Give up the place in the queue and the lease, and record the tokens that were used."""
        self._resources.close()

    async def tokenize(
        self,
        prompts: Sequence[Sequence[Piece]],
        *,
        add_special: bool = False,
        spelling: SpecialTokenMode,
    ) -> list[bytes]:
        if self._ticket:  # it may have lost its place while it was templated
            self.served.pool.admission.check_ticket(self._ticket)
        tokenizer = self.served.pool.tokenizer
        return await tokenizer.tokenize(
            prompts, add_special=add_special, spelling=spelling, caller=self.caller.name
        )

    async def detokenize(
        self, sequences: Sequence[bytes], *, as_pieces: bool = False
    ) -> list[bytes]:
        return await self.served.pool.tokenizer.detokenize(
            sequences, as_pieces=as_pieces, caller=self.caller.name
        )

    async def check_grammar(self, grammar: str, guide: str) -> None:
        """Raises BadTask."""
        if (grammar, guide) in (("", ""), self._sound):
            return
        if len((grammar or guide).encode()) > limits.GRAMMAR_BYTES:
            raise BadTask(f"its grammar is over the limit of {limits.GRAMMAR_BYTES} bytes")
        await self.served.pool.tokenizer.check_grammar(grammar, guide, self.caller.name)
        self._sound = grammar, guide

    @contextmanager
    def submit(
        self, tasks: Sequence[SlotTask], pin: int | None = None, *, pin_is_hint: bool = False
    ) -> Iterator[Request]:
        assert self._ticket
        tasks = [*map(self.media.attached, tasks)] if self.media.has_files else tasks
        with self.served.pool.submit(self._ticket, tasks, pin, pin_is_hint=pin_is_hint) as request:
            self.jobs += request.jobs
            yield request
