"""The main loop of the tokenizer process."""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain

from protocol.messages import Step
from protocol.model import NO_TOKEN
from protocol.results import (
    Cancelled,
    Detokenized,
    Failure,
    GrammarChecked,
    MediaInspected,
    Result,
    Tokenized,
)
from protocol.tasks import (
    SHORT_WORK,
    Cancel,
    CheckGrammar,
    Detokenize,
    InspectMedia,
    Task,
    Tokenize,
    estimate_work,
)
from protocol.tokens import pack, unpack
from worker.engine.projector import Projector
from worker.engine.vocabulary import Vocabulary
from worker.link import GatewayLink
from worker.media.files import read_file
from worker.media.images import Pixels
from worker.tokenizer.forks import ForkLimit, Forks
from worker.tokenizer.grammars import try_grammar
from worker.tokenizer.prompts import PromptTokenizer

_TEXT_LIMIT = ForkLimit(
    30, "the text takes longer to tokenize than the limit of 30 s", "the text crashes the tokenizer"
)
_GRAMMAR_LIMIT = ForkLimit(
    2,
    "the grammar takes longer to compile than the limit of 2 s",
    "the grammar crashes its compiler",
)
_SCHEMA_LIMIT = ForkLimit(
    2, "it takes longer to check than the limit of 2 s", "the schema crashes its checker"
)
_MEDIA_LIMIT = ForkLimit(
    30, "the file takes longer to read than the limit of 30 s", "the file crashes its decoder"
)


class TokenizerLoop:
    """Answers the tasks that need only a vocabulary: short ones at once, and others in forks."""

    def __init__(
        self, link: GatewayLink, vocabulary: Vocabulary, projector: Projector | None = None
    ) -> None:
        self._link = link
        self._vocabulary = vocabulary
        self._projector = projector
        self._prompts = PromptTokenizer(vocabulary)
        self._forks = Forks()
        self._good_grammars = deque[tuple[str, str]](maxlen=32)  # agents repeat their tools

    def step(self) -> None:
        """Wait for new tasks or finished forks, and send their results."""
        # Each task is answered before the next begins: the gateway blames a crash on the oldest.
        for task in self._link.receive(wakeup_fd=self._forks.wakeup_fd):
            if result := self._start_task(task):
                self._link.send(Step((result,)))
        for task, result in self._forks.take_finished():
            is_good = isinstance(result, GrammarChecked)
            if is_good and isinstance(task, CheckGrammar) and not task.schema:
                self._good_grammars.append((task.grammar, task.guide))
            self._link.send(Step((result,)))

    def _start_task(self, task: Task) -> Result | None:
        """Return the task's result, or start a fork for it and return None."""
        match task:
            case Cancel():
                self._forks.cancel(task)
                return Cancelled(task.id)
            case CheckGrammar() if task.schema:
                # At the top, this import would slow each start. In a fork, it would be repeated.
                from worker.tokenizer.schemas import check_value

                self._forks.start(task, partial(_check_schema, task, check_value), _SCHEMA_LIMIT)
            case CheckGrammar() if (task.grammar, task.guide) in self._good_grammars:
                return GrammarChecked(task.id)
            case CheckGrammar():
                if task.guide:
                    _ = self._vocabulary.guidance  # built here, so that it outlives the fork
                self._forks.start(task, partial(self._run_or_fail, task), _GRAMMAR_LIMIT)
            case InspectMedia():
                self._forks.start(task, partial(self._run_or_fail, task), _MEDIA_LIMIT)
            case Tokenize() | Detokenize() if estimate_work(task) > SHORT_WORK:
                self._forks.start(task, partial(self._run_or_fail, task), _TEXT_LIMIT)
            case _:
                return self._run_or_fail(task)
        return None

    def _run_or_fail(self, task: Task) -> Result:
        try:
            return self._run_task(task)
        except ValueError as error:
            return Failure(task.id, str(error), bad_input=True)

    def _run_task(self, task: Task) -> Result:
        match task:
            case Tokenize():
                prompts = (
                    self._prompts.tokenize(p, task.add_special, task.special_tokens)
                    for p in task.prompts
                )
                return Tokenized(task.id, tuple(map(pack, prompts)))
            case Detokenize():
                pieces = [self._token_pieces(unpack(packed)) for packed in task.sequences]
                if task.as_pieces:
                    return Detokenized(task.id, tuple(chain.from_iterable(pieces)))
                return Detokenized(task.id, tuple(map(b"".join, pieces)))
            case CheckGrammar():
                try_grammar(task, self._vocabulary)
                return GrammarChecked(task.id)
            case InspectMedia() if projector := self._projector:
                content = read_file(task.data, projector.info.modalities)
                # Scaling can fail on an odd shape, and had better do so here than in a worker.
                count_only = isinstance(content, Pixels) and content.is_ordinary
                pieces_of_file = projector.preprocess(content, count_only=count_only).pieces
                return MediaInspected(task.id, projector.info.fingerprint, pieces_of_file)
            case _:
                raise ValueError(f"a tokenizer takes no {type(task).__name__} task")

    def _token_pieces(self, tokens: list[int]) -> list[bytes]:
        """Return each token's bytes. The ids in a media span have none."""
        self._vocabulary.check([token for token in tokens if token >= NO_TOKEN])
        return [self._vocabulary.piece(token) if token >= 0 else b"" for token in tokens]


def _check_schema(task: CheckGrammar, check_value: Callable[[str, str], None]) -> Result:
    try:
        check_value(task.schema, task.value)
    except ValueError as error:
        return Failure(task.id, str(error), bad_input=True)
    return GrammarChecked(task.id)
