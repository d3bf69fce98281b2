"""A launched batch, and the sampling of its outputs."""

import time

from worker.engine.interface import Capabilities, HostRows, Logits, Outputs
from worker.engine.plan import Chunk, Plan
from worker.sampling.draws import SampleBatch, SampleRequest
from worker.scheduling.scheduler import SchedulerOutput
from worker.scheduling.sequence import Phase
from worker.slots.request_state import RequestState


class RunningBatch:
    """A batch that the engine has been given, with the samples to take from its outputs."""

    def __init__(self, scheduled: SchedulerOutput, requests: list[RequestState]) -> None:
        self.scheduled = scheduled
        self.requests = requests  # one for each chunk
        self.started_at = self.ended_at = time.monotonic()
        self.samples: dict[RequestState, SampleRequest] = {}  # taken by the loop
        self.slow_samples: dict[RequestState, SampleRequest] = {}  # taken by background threads
        self.prompts: list[tuple[RequestState, range]] = []  # each with the rows that score it
        self._slow_rows: dict[SampleRequest, list[Logits]] = {}

    @property
    def is_partial_prefill(self) -> bool:
        """Whether it holds only text from the middle of prompts, and so has no outputs."""
        plan = self.scheduled.plan
        if self.scheduled.has_streams or plan.media:
            return False
        return not any(chunk.n_outputs for chunk in plan.chunks)

    @property
    def is_plain_decode(self) -> bool:
        """Whether it has one token a stream, and `sample_before` is all that needs its outputs."""
        if self.prompts or self.scheduled.plan.n_tokens != len(self.requests):
            return False
        return all(request.sampler.batches for request in self.samples)

    def prepare_samples(self, end_tokens: frozenset[int], *, overlaps: bool) -> None:
        """Do all of the sampling that does not depend on the logits, grammars' masks included.

        `overlaps` says whether the next step could run while threads still sample this one.
        """
        end_row = 0
        for request, chunk in zip(self.requests, self.scheduled.plan.chunks, strict=True):
            sequence = request.sequence
            row = end_row
            end_row += chunk.n_outputs
            wants_token = sequence.phase is Phase.DECODE
            if sequence.phase is Phase.PREFILL:
                scored_rows = range(row, end_row) if sequence.scores_prompt else range(0)
                self.prompts.append((request, scored_rows))
                wants_token = request.n_tokens_left > 0
                row = end_row - 1
            if wants_token and not sequence.n_pending:
                n_drafted = end_row - row - 1
                draft = chunk.tokens[len(chunk.tokens) - n_drafted :]
                sample = SampleRequest(request.sampler, row, draft, request.n_tokens_left)
                self.samples[request] = sample
        # GBNF waits for another process, so it always goes to a thread. Sampling a whole row takes
        # a millisecond or two, which is better spent beside a next step that need not wait for it.
        slow = [request for request in self.samples if not request.sampler.batches]
        if not (overlaps and len(slow) < len(self.samples)):
            slow = [request for request in slow if request.sampler.gbnf_checker]
        self.slow_samples = {request: self.samples.pop(request) for request in slow}
        self._end_tokens = end_tokens
        self.draws = SampleBatch(list(self.samples.values()), end_tokens)

    def plan_next_decode(self, capabilities: Capabilities) -> "RunningBatch | None":
        """Return the same streams with one token each, if that can be planned before sampling.

        A stream whose slow sample is not done brings a padding token, so that the batch keeps its
        shape. It is left out if its cache could not drop that token. So is a stream that is
        sampling its last token.
        """
        plan = self.scheduled.plan
        requests = self.requests
        if self.prompts or plan.n_tokens > len(requests):
            return None
        plain = [r for r in self.samples if r.sampler.batches and not r.sampler.guide]
        if 2 * len(plain) < len(requests):
            return None  # most have a grammar or a slow sample, so it is better to wait for them
        requests = [request for request in requests if request.n_tokens_left > 1]
        if not capabilities.rewinds:
            requests = [r for r in requests if r in self.samples or r.sequence.n_pending]
        if not requests or (len(requests) < len(self.requests) and not capabilities.unified):
            return None
        chunks = [Chunk(r.sequence.id, r.sequence.n_computed, [0], 1) for r in requests]
        return RunningBatch(SchedulerOutput(Plan(chunks, plan.scales), has_streams=True), requests)

    def take_outputs(self, outputs: Outputs) -> None:
        """Note the batch's end, and copy the slow samples' rows, which a launch would overwrite."""
        self.ended_at = time.monotonic()
        for sample in self.slow_samples.values():
            rows = range(sample.row, sample.row + 1 + len(sample.draft))
            self._slow_rows[sample] = [outputs.row(row).copy() for row in rows]

    def sample_before(self, next_batch: "RunningBatch", outputs: Outputs) -> list[int]:
        """Return a token for each of `samples`, just before the next batch overwrites the rows."""
        self.take_outputs(outputs)
        next_batch.started_at = self.ended_at
        return self.draws.pick(outputs)

    def sample_inputs(self, next_batch: "RunningBatch", outputs: Outputs) -> list[int]:
        """Sample one input token for each sequence of the next batch.

        A sequence with no allowed token will fail, so it gets token 0 as padding.
        """
        tokens = self.sample_before(next_batch, outputs)
        if list(self.samples) != next_batch.requests:
            by_request = dict(zip(self.samples, tokens, strict=True))
            tokens = [by_request.get(r, r.sequence.first_pending) for r in next_batch.requests]
        return tokens if min(tokens) >= 0 else [max(token, 0) for token in tokens]

    def sample_slowly(self, sample: SampleRequest) -> SampleRequest:
        """Fill one of `slow_samples` in from its copied rows, and return it. A thread runs this."""
        sample.row = 0
        SampleBatch([sample], self._end_tokens).finish(HostRows(self._slow_rows[sample]))
        return sample
