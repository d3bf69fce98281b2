"""A worker's tasks, from their arrival until their last result."""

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
    Forget,
    Learn,
    SlotErase,
    SlotRestore,
    SlotSave,
    Task,
)
from worker.drafting.drafter import Drafter
from worker.kv.files import SlotFolder
from worker.kv.manager import KvManager, Outcome
from worker.scheduling.sequence import Phase
from worker.slots.background import Background
from worker.slots.media import MediaEncoder
from worker.slots.outbox import Outbox
from worker.slots.request_state import ModelResources, RequestState

_COPY_SECONDS = 0.05  # once a step has copied caches for this long, further tasks wait for the next


class RequestTable:
    def __init__(
        self,
        kv: KvManager,
        folder: SlotFolder,
        resources: ModelResources,
        outbox: Outbox,
        background: Background,
        drafter: Drafter,
        encoder: MediaEncoder | None = None,
    ) -> None:
        self._kv, self._folder, self._resources = kv, folder, resources
        self._outbox, self._background = outbox, background
        self._drafter, self._encoder = drafter, encoder
        self.requests: dict[int, RequestState] = {}  # by task
        self._waiting: list[RequestState] = []  # for their place on the device
        self.has_backlog = False
        """Whether some could be placed at once, given the time."""

    def admit(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._attempt(task.id, partial(self._admit, task))
        self.finish_background()
        if self._waiting:
            self._place()

    def finish_background(self) -> None:
        for id, apply in self._background.finished():
            self._attempt(id, apply)

    def end(self, request: RequestState, *results: Result) -> None:
        """The results are for one that has not ended by itself."""
        id = request.task.id
        self._background.abandon(id.__eq__)
        self._outbox.collect(request)
        self._outbox.add(*([] if request.ended else results))
        request.sequence.wanted |= not request.ended  # it may be resumed, or sent again
        self._kv.release(request.sequence)
        del self.requests[id]
        if request in self._waiting:
            self._waiting.remove(request)
        self.has_backlog = bool(self._waiting)  # one may have been waiting for its prompt

    def transfer(self, *, idle: bool) -> None:
        """Between the tiers. A task may have been waiting for that."""
        self._kv.transfer(idle=idle)
        for request in self.requests.values() if self._encoder else ():
            self.supply(request)  # its load may be over
        if self._kv.has_news:
            self._outbox.add()
        if self._waiting and not self._kv.is_busy:
            self._place()

    def supply(self, request: RequestState) -> None:
        """Its prompt has moved on, and may need the next of its files encoded."""
        sequence, task = request.sequence, request.task
        if not (self._encoder and sequence.spans and sequence.phase is Phase.PREFILL):
            return
        if (
            work := self._encoder.next_for(sequence, task.media)
        ) and task.id not in self._background:
            self._background.start(task.id, work, sequence.spans.update)

    def preempt_youngest(self) -> None:
        *others, youngest = sorted(
            id
            for id, request in self.requests.items()
            if request.sequence.phase is not Phase.WAITING
        )
        full = Failure(youngest, "the KV cache cannot hold this task alone", bad_input=False)
        self.end(self.requests[youngest], Preempted(youngest) if others else full)

    def _attempt(self, id: int, act: Callable[[], None]) -> None:
        try:
            act()
        except (ValueError, OSError) as error:
            failure = Failure(id, str(error), bad_input=isinstance(error, ValueError))
            if request := self.requests.get(id):
                self.end(request, failure)
            else:
                self._outbox.add(failure)

    def _admit(self, task: Task) -> None:
        outbox, start = self._outbox, partial(self._background.start, task.id)
        match task:
            case Completion() if task.guide or task.params.grammar or task.resume.tokens:
                start(partial(RequestState, task, self._resources), self._enrol)
            case Completion():
                self._enrol(RequestState(task, self._resources))
            case Cancel():
                self._background.abandon(task.ends)
                for id in [*filter(task.ends, self.requests)]:
                    self.end(self.requests[id])
                if task.id == EVERY_TASK:  # a new gateway, whose keys may have the old one's names
                    self._drafter.forget()
                outbox.add(Cancelled(task.id))
            case Learn():
                self._drafter.hear(task.replies)
            case Forget():
                self._drafter.forget()
            case SlotSave():
                start(self._folder.save(task), outbox.add)
            case SlotRestore():
                start(partial(self._folder.read, task), lambda restore: outbox.add(restore()))
            case SlotErase():
                outbox.add(self._empty_slot(task))
            case CacheErase():
                start(self._kv.erase(task.only), lambda _: outbox.add(SlotErased(task.id, 0)))
            case _:
                raise ValueError(f"a worker that generates takes no {type(task).__name__} task")

    def _empty_slot(self, task: SlotErase) -> SlotErased:
        held = self._kv.slots[task.slot]
        if not held:
            return SlotErased(task.id, 0)
        conversation = CachedConversation(held.tokens.tobytes(), *held.key)
        erased = SlotErased(task.id, held.n_computed, conversation)
        self._kv.vacate(task.slot)
        return erased

    def _enrol(self, request: RequestState) -> None:
        self.requests[request.task.id] = request
        self._waiting.append(request)
        self.has_backlog = True

    def _place(self) -> None:
        deadline = time.monotonic() + _COPY_SECONDS
        for request in self._waiting.copy():
            self.has_backlog = time.monotonic() > deadline
            if self.has_backlog:
                return
            match self._kv.match(request.sequence):
                case Outcome.PLACED:
                    self._waiting.remove(request)
                    self.supply(request)
                case Outcome.NO_ROOM:
                    self.end(request, Preempted(request.task.id))
