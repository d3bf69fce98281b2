"""From a step's outputs to each sequence's next tokens: sampled, drafted or forced."""

from dataclasses import dataclass, field

from worker.engine.interface import Outputs
from worker.sampling.picker import Picker
from worker.sampling.sampler import Sampler, Scorer


@dataclass(eq=False, slots=True)
class SampleRequest:
    sampler: Sampler
    row: int  # the next to sample from; one more follows for each token of the draft
    draft: list[int]
    room: int  # for tokens, before a limit or a context shift
    tokens: list[int] = field(default_factory=list)
    scorers: tuple[Scorer, ...] = ()
    n_accepted: int = 0  # so many of the tokens are the draft's, and in the cache already
    error: ValueError | None = None


class Draws:
    """Some draws, made ready before their logits exist.

    They touch nothing but their samplers, so any thread may carry them out.
    """

    def __init__(self, draws: list[SampleRequest], ending: frozenset[int]) -> None:
        self._draws, self._ending = draws, ending
        self._together = [draw for draw in draws if draw.sampler.batches]
        self._picker = Picker([d.sampler for d in self._together], [d.row for d in self._together])
        self._picked: list[int] | None = None

    def pick(self, outputs: Outputs) -> list[int]:
        """The first token of each draw that batches. That is all that a next launch may need."""
        if self._picked is None:
            self._picked = self._picker.pick(outputs) if self._together else []
        return self._picked

    def finish(self, outputs: Outputs) -> None:
        """After `pick`, it reads the outputs only for drafts and for draws that do not batch."""
        picked = {}
        for place, token in enumerate(self.pick(outputs)):
            picked[self._together[place]] = token, self._picker.scorer(place, token)
        going_on = []
        for draw in self._draws:
            try:
                chosen = picked.get(draw) or draw.sampler.sample(outputs.row(draw.row))
                if self._take(draw, *chosen):
                    going_on.append(draw)
            except ValueError as error:
                draw.error = error
        if going_on:
            Draws(going_on, self._ending).finish(outputs)

    def _take(self, draw: SampleRequest, token: int, scorer: Scorer | None) -> bool:
        """Returns whether the draft was right, so that its next row holds."""
        sampler = draw.sampler
        sampler.accept(sampler.checked(token))
        draw.tokens.append(token)
        if scorer:
            draw.scorers += (scorer,)
        if token in self._ending or len(draw.tokens) >= draw.room:
            return False
        if sampler.guide and (forced := sampler.forced()[: draw.room - len(draw.tokens)]):
            for token in forced:
                sampler.accept(token)
            draw.tokens += forced
        for token in draw.tokens[draw.n_accepted :]:
            if draw.n_accepted == len(draw.draft) or draw.draft[draw.n_accepted] != token:
                return False
            draw.n_accepted += 1
            draw.row += 1
        return True
