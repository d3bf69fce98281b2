"""Ends the reasoning of a chat that is under way, at its client's request."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gateway.generation.generate import Generation
from gateway.generation.use import ModelUse
from gateway.pool.request import Job
from protocol.messages import Feature
from protocol.tasks import Completion, EndReasoning, ReasoningEnd
from protocol.tokens import count


class ControlRefused(Exception):
    """The reasoning cannot be ended. The message tells the client why."""


def make_reasoning_end(
    generation: Generation, message: str, *, has_tools: bool
) -> ReasoningEnd | None:
    """Return what would end a chat's reasoning, or None if the model will not reason."""
    markers = generation.thought
    if markers is None:
        return None
    closing = markers.closings[0]
    if not has_tools:  # a tool call would come in place of the answer's header
        closing += markers.before_answer
    return ReasoningEnd(markers, message, closing)


class ControlledChats:
    """The chats with `reasoning_control` that are under way, by owner and id."""

    def __init__(self) -> None:
        self._chats: dict[tuple[str, str], tuple[ModelUse, ReasoningEnd | None]] = {}

    @contextmanager
    def register(self, chat_id: str, use: ModelUse, ending: ReasoningEnd | None) -> Iterator[None]:
        """Let the chat's owner end its reasoning, until the block ends."""
        key = use.caller.owner, chat_id
        self._chats[key] = use, ending
        try:
            yield
        finally:
            del self._chats[key]

    def end_reasoning(self, owner: str, chat_id: str) -> None:
        """End the reasoning of each of a chat's choices, or raise ControlRefused."""
        if (owner, chat_id) not in self._chats:
            raise ControlRefused("this key has no running chat with this id and reasoning_control")
        use, ending = self._chats[owner, chat_id]
        workers = use.served.pool.workers
        if ending is None:
            raise ControlRefused("this chat has no reasoning to end")
        if any(_task_of(job).params.grammar for job in use.jobs):
            raise ControlRefused("this chat's GBNF grammar decides where its reasoning ends")
        if any(Feature.END_REASONING not in worker.features for worker in workers.connected):
            raise ControlRefused("a worker of this model is too old to end reasoning")
        for job in use.jobs:
            order = replace(ending, position=count(job.generated))
            # The task carries the order to the job's next slot, after the queue or a failover.
            job.task = replace(_task_of(job), reasoning_end=order)
            if job.has_slot:
                assert job.slot_id is not None and job.task_id is not None
                worker, _ = workers.slots[job.slot_id]
                workers.enqueue(worker, EndReasoning(job.task_id, order))
        workers.flush()


def _task_of(job: Job) -> Completion:
    assert isinstance(job.task, Completion)
    return job.task
