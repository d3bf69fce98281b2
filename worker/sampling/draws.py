"""The entry to sampling: from a step's outputs to tokens that are sampled, drafted or forced."""

from dataclasses import dataclass, field

from worker.engine.interface import Outputs
from worker.sampling.batch_sampler import BatchSampler
from worker.sampling.sampler import Sampler, Scorer


@dataclass(eq=False, slots=True)
class SampleRequest:
    """What one sequence wants sampled from a step. The fields from `tokens` on are the result."""

    sampler: Sampler
    row: int  # the next row to sample from; one more follows for each token of the draft
    draft: list[int]
    room: int  # how many tokens fit before a limit or a context shift
    tokens: list[int] = field(default_factory=list)
    scorers: tuple[Scorer, ...] = ()
    n_accepted: int = 0  # how many of the tokens match the draft, and so are in the cache already
    error: ValueError | None = None


class SampleBatch:
    """Several sample requests, prepared before their logits exist.

    They touch nothing but their samplers, so any thread may carry them out.
    """

    def __init__(self, requests: list[SampleRequest], end_tokens: frozenset[int]) -> None:
        self._requests = requests
        self._end_tokens = end_tokens
        self._batched = [request for request in requests if request.sampler.batches]
        self._batch_sampler = BatchSampler(
            [request.sampler for request in self._batched],
            [request.row for request in self._batched],
        )
        self._picked: list[int] | None = None

    def pick(self, outputs: Outputs) -> list[int]:
        """Return the first token of each batched request, which is all that a next launch needs."""
        if self._picked is None:
            self._picked = self._batch_sampler.sample(outputs) if self._batched else []
        return self._picked

    def finish(self, outputs: Outputs) -> None:
        """Fill in every request's result, going on for as long as its draft is right.

        After `pick`, it reads the outputs only for drafts and for requests that are not batched.
        """
        picked = {}
        for index, token in enumerate(self.pick(outputs)):
            picked[self._batched[index]] = token, self._batch_sampler.scorer(index, token)
        continuing = []
        for request in self._requests:
            try:
                if request in picked:
                    token, scorer = picked[request]
                else:
                    token, scorer = request.sampler.sample(outputs.row(request.row))
                if self._take(request, token, scorer):
                    continuing.append(request)
            except ValueError as error:
                request.error = error
        if continuing:
            SampleBatch(continuing, self._end_tokens).finish(outputs)

    def _take(self, request: SampleRequest, token: int, scorer: Scorer | None) -> bool:
        """Add a sampled token, and those that a schema forces after it.

        Return whether they all match the draft, so that the request's next row is valid.
        """
        sampler = request.sampler
        sampler.check_token(token)
        sampler.accept(token)
        request.tokens.append(token)
        if scorer:
            request.scorers += (scorer,)
        if token in self._end_tokens or len(request.tokens) >= request.room:
            return False
        if sampler.guide:
            forced = sampler.forced_tokens()[: request.room - len(request.tokens)]
            for token in forced:
                sampler.accept(token)
            request.tokens += forced
        draft = request.draft
        for token in request.tokens[request.n_accepted :]:
            if request.n_accepted == len(draft) or draft[request.n_accepted] != token:
                return False
            request.n_accepted += 1
            request.row += 1
        return True
