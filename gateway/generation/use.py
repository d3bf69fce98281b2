"""One request's use of one model: all that it asks of the tokenizer and the workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

from gateway.config.settings import ServerSettings
from gateway.generation.catalog import ServedModel
from gateway.generation.media import RequestMedia
from gateway.http import limits
from gateway.http.body import run_json_work
from gateway.http.body_memory import Claim
from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.pool.errors import BadTask
from gateway.pool.load_queue import ModelLease
from gateway.pool.queue import Ticket
from gateway.pool.request import Job, Request
from gateway.pool.shares import Tenant
from protocol.tasks import Piece, SlotTask, SpecialTokenMode

if TYPE_CHECKING:
    from gateway.generation.choices import Choice

T = TypeVar("T")


class ModelUse:
    """What one request holds of a model: its lease, its place in the queue, its media and jobs."""

    def __init__(
        self,
        served: ServedModel,
        caller: Caller,
        settings: ServerSettings,
        claim: Claim,
        n_body_bytes: int,
        record_usage: Callable[[str, Sequence[Job]], None],
    ) -> None:
        self.served = served
        self.caller = caller
        self.claim = claim
        self.n_body_bytes = n_body_bytes
        self.media = RequestMedia(served, caller, settings, claim)
        self.jobs: list[Job] = []
        self.counts_tokens = True  # false if its jobs will be resumed, and counted then
        # These three are for the request's log line and its span.
        self.lease: ModelLease | None = None
        self.reply_id = ""
        self.choices: Sequence[Choice] = ()
        self._record_usage = record_usage
        self._resources = ExitStack()
        self._ticket: Ticket | None = None
        self._last_checked = "", ""  # the last grammar and guide that compiled

    async def offload(self, work: Callable[[], T]) -> T:
        """Run work whose cost grows with the request's body: in a thread, if the body is large."""
        return await run_json_work(self.caller.name, self.n_body_bytes, work)

    def lease_model(self, *, may_load: bool = True) -> ModelLease:
        """Keep the model loaded, or ask for it, until `close`."""
        if not may_load and self.served.is_unloaded:
            raise ApiError(400, "model is not loaded", "model")
        leasing = self.served.pool.lease(for_batch=self.caller.is_batch)
        self.lease = self._resources.enter_context(leasing)
        return self.lease

    def admit(self, user: str) -> None:
        """Take a place in the model's queue, until `close`."""
        self._resources.callback(self._count_tokens, user)
        tenant = Tenant.of(self.caller, user)
        self._ticket = self._resources.enter_context(self.served.pool.admit(tenant))

    def hand_over(self) -> ExitStack:
        """Return all that `close` would release, for a new owner to close."""
        return self._resources.pop_all()

    def close(self) -> None:
        """Give up the place in the queue and the lease, and record the tokens that were used."""
        self._resources.close()

    def _count_tokens(self, user: str) -> None:
        if self.counts_tokens:
            self._record_usage(user, self.jobs)

    async def tokenize(
        self,
        prompts: Sequence[Sequence[Piece]],
        *,
        add_special: bool = False,
        special_tokens: SpecialTokenMode,
    ) -> list[bytes]:
        if self._ticket:  # it may have lost its place while it was templated
            self.served.pool.admission.check_ticket(self._ticket)
        tokenizer = self.served.pool.tokenizer
        return await tokenizer.tokenize(
            prompts, add_special=add_special, special_tokens=special_tokens, caller=self.caller.name
        )

    async def detokenize(
        self, sequences: Sequence[bytes], *, as_pieces: bool = False
    ) -> list[bytes]:
        return await self.served.pool.tokenizer.detokenize(
            sequences, as_pieces=as_pieces, caller=self.caller.name
        )

    async def check_grammar(self, grammar: str, guide: str) -> None:
        """Raise BadTask unless the GBNF `grammar` or the llguidance `guide` compiles."""
        if (grammar, guide) in (("", ""), self._last_checked):
            return
        if len((grammar or guide).encode()) > limits.GRAMMAR_BYTES:
            raise BadTask(f"its grammar is over the limit of {limits.GRAMMAR_BYTES} bytes")
        await self.served.pool.tokenizer.check_grammar(grammar, guide, self.caller.name)
        self._last_checked = grammar, guide

    @contextmanager
    def submit(
        self, tasks: Sequence[SlotTask], pin: int | None = None, *, pin_is_hint: bool = False
    ) -> Iterator[Request]:
        """Queue the tasks, with the media of their prompts. Leaving the block cancels them."""
        assert self._ticket
        if self.media.has_files:
            tasks = [self.media.attach_files(task) for task in tasks]
        with self.served.pool.submit(self._ticket, tasks, pin, pin_is_hint=pin_is_hint) as request:
            self.jobs += request.jobs
            yield request
