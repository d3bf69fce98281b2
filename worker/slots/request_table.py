"""Admit a worker's tasks, and keep its requests from their arrival until their last result."""

import time
from collections.abc import Callable
from functools import partial

from protocol.results import Cancelled, Failure, Preempted, Result, SlotErased
from protocol.tasks import (
    EVERY_TASK,
    CachedConversation,
    CacheErase,
    Cancel,
    Completion,
    EndReasoning,
    ForgetReplies,
    LearnReplies,
    ReasoningEnd,
    SlotErase,
    SlotRestore,
    SlotSave,
    Task,
)
from worker.drafting.drafter import Drafter
from worker.kv.manager import KvManager, Outcome
from worker.kv.slot_folder import SlotFolder
from worker.scheduling.sequence import Phase
from worker.slots.background import Background
from worker.slots.media import MediaEncoder
from worker.slots.outbox import Outbox
from worker.slots.request_state import ModelResources, RequestState

_COPY_SECONDS = 0.05  # once a step has copied caches for this long, further tasks wait for the next


class RequestTable:
    """A worker's running and waiting requests. It also carries out the tasks that need no batch."""

    def __init__(
        self,
        kv: KvManager,
        folder: SlotFolder,
        resources: ModelResources,
        outbox: Outbox,
        background: Background,
        drafter: Drafter,
        encoder: MediaEncoder | None,
    ) -> None:
        self._kv = kv
        self._folder = folder
        self._resources = resources
        self._outbox = outbox
        self._background = background
        self._drafter = drafter
        self._encoder = encoder
        self.requests: dict[int, RequestState] = {}  # by task id
        self._waiting: list[RequestState] = []  # those that have no place on the device yet
        self._early_orders: dict[int, ReasoningEnd] = {}  # for requests that a thread is building
        self.has_backlog = False
        """Whether a waiting request may be placeable at once, so that the loop must not sleep."""

    def admit(self, tasks: list[Task]) -> None:
        """Start new tasks, apply finished background work, and place the waiting requests."""
        for task in tasks:
            self._run_or_fail(task.id, partial(self._start_task, task))
        self.finish_background()
        if self._waiting:
            self._place_waiting()

    def finish_background(self) -> None:
        for task_id, apply in self._background.take_finished():
            self._run_or_fail(task_id, apply)

    def finish(self, request: RequestState, reason: Result | None = None) -> None:
        """Report a request's last output, and release its sequence.

        `reason` is then its last result, unless it has finished by itself.
        """
        task_id = request.task.id
        self._background.cancel(lambda other: other == task_id)
        self._outbox.add_last_output(request)  # this detokenizes, and may find a stop string
        if not request.finished:
            request.sequence.wanted = True  # it may be resumed, or sent again
            if reason is not None:
                self._outbox.add_result(reason)
        self._kv.release(request.sequence)
        del self.requests[task_id]
        if request in self._waiting:
            self._waiting.remove(request)
        self.has_backlog = bool(self._waiting)  # one may have been waiting for its prompt

    def transfer_caches(self, *, idle: bool) -> None:
        """Move caches between the tiers, and go on with the requests that waited for that."""
        self._kv.transfer(idle=idle)
        if self._encoder:
            for request in self.requests.values():
                self.encode_next_media(request)  # its cache may have been loaded
        if self._kv.has_published:
            self._outbox.is_urgent = True
        if self._waiting and not self._kv.is_busy:
            self._place_waiting()

    def encode_next_media(self, request: RequestState) -> None:
        """Start encoding the next file of a prompt that has moved on, if it needs one."""
        sequence = request.sequence
        if not (self._encoder and sequence.spans and sequence.phase is Phase.PREFILL):
            return
        work = self._encoder.next_work(sequence, request.task.media)
        if work and request.task.id not in self._background:
            self._background.start(request.task.id, work, sequence.spans.update)

    def preempt_youngest(self) -> None:
        """Preempt the youngest request on the device, or fail it if it is the only one there."""
        placed = [id for id, r in self.requests.items() if r.sequence.phase is not Phase.WAITING]
        youngest = max(placed)
        reason: Result = Preempted(youngest)
        if len(placed) == 1:
            reason = Failure(youngest, "the KV cache cannot hold this task alone", bad_input=False)
        self.finish(self.requests[youngest], reason)

    def _run_or_fail(self, task_id: int, action: Callable[[], None]) -> None:
        """Run the action. Bad input or an I/O error in it fails this task alone."""
        try:
            action()
        except (ValueError, OSError) as error:
            failure = Failure(task_id, str(error), bad_input=isinstance(error, ValueError))
            if request := self.requests.get(task_id):
                self.finish(request, failure)
            else:
                self._outbox.add_result(failure)

    def _start_task(self, task: Task) -> None:
        reply = self._outbox.add_result
        in_background = partial(self._background.start, task.id)
        match task:
            case Completion() if task.guide or task.params.grammar or task.resume.tokens:
                # Compiling a grammar or replaying tokens would hold the loop up.
                in_background(partial(RequestState, task, self._resources), self._add_request)
            case Completion():
                self._add_request(RequestState(task, self._resources))
            case Cancel():
                self._background.cancel(task.ends)
                for task_id in list(filter(task.ends, self.requests)):
                    self.finish(self.requests[task_id])
                if task.id == EVERY_TASK:  # a new gateway, whose keys may have the old one's names
                    self._drafter.clear()
                reply(Cancelled(task.id))
            case EndReasoning():
                self._end_reasoning(task)
            case LearnReplies():
                self._drafter.queue_replies(task.replies)
            case ForgetReplies():
                self._drafter.clear()
            case SlotSave():
                in_background(self._folder.save(task), reply)
            case SlotRestore():
                in_background(partial(self._folder.read, task), lambda restore: reply(restore()))
            case SlotErase():
                reply(self._erase_slot(task))
            case CacheErase():
                in_background(self._kv.erase(task.only), lambda _: reply(SlotErased(task.id, 0)))
            case _:
                raise ValueError(f"a worker that generates takes no {type(task).__name__} task")

    def _end_reasoning(self, task: EndReasoning) -> None:
        """Pass an order on to its request, or keep it for one that a thread is still building."""
        if request := self.requests.get(task.id):
            request.end_reasoning(task.order)
            return
        orders = self._early_orders | {task.id: task.order}
        self._early_orders = {id: order for id, order in orders.items() if id in self._background}

    def _erase_slot(self, task: SlotErase) -> SlotErased:
        sequence = self._kv.slots[task.slot]
        if not sequence:
            return SlotErased(task.id, 0)
        conversation = CachedConversation(sequence.tokens.tobytes(), *sequence.key)
        erased = SlotErased(task.id, sequence.n_computed, conversation)
        self._kv.vacate(task.slot)
        return erased

    def _add_request(self, request: RequestState) -> None:
        if order := self._early_orders.pop(request.task.id, None):
            request.end_reasoning(order)
        self.requests[request.task.id] = request
        self._waiting.append(request)
        self.has_backlog = True

    def _place_waiting(self) -> None:
        """Start the waiting requests on the device, each from the best cache that it finds."""
        deadline = time.monotonic() + _COPY_SECONDS
        for request in self._waiting.copy():
            self.has_backlog = time.monotonic() > deadline
            if self.has_backlog:
                return
            match self._kv.match(request.sequence):
                case Outcome.PLACED:
                    self._waiting.remove(request)
                    self.encode_next_media(request)
                case Outcome.NO_ROOM:
                    self.finish(request, Preempted(request.task.id))
