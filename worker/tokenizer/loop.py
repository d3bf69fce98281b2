"""Answer the tasks that need only a vocabulary: short ones at once, and the others in forks."""

from collections import deque
from collections.abc import Callable
from functools import partial

from protocol.messages import Step
from protocol.model import NO_TOKEN
from protocol.results import (
    Cancelled,
    Detokenized,
    Failure,
    GrammarChecked,
    Inspected,
    Result,
    Tokenized,
)
from protocol.tasks import (
    SHORT_WORK,
    Cancel,
    CheckGrammar,
    Detokenize,
    Inspect,
    Task,
    Tokenize,
    work_in,
)
from protocol.tokens import pack, unpack
from worker.engine.projector import Projector
from worker.engine.vocabulary import Vocabulary
from worker.link import GatewayLink
from worker.media.files import read_file
from worker.media.images import Pixels
from worker.tokenizer.forks import Allowance, Forks
from worker.tokenizer.grammars import try_grammar
from worker.tokenizer.prompts import PromptTokenizer

_FOR_TEXT = Allowance(
    30, "the text takes longer to tokenize than the limit of 30 s", "the text crashes the tokenizer"
)
_FOR_GRAMMAR = Allowance(
    2,
    "the grammar takes longer to compile than the limit of 2 s",
    "the grammar crashes its compiler",
)
_FOR_SCHEMA = Allowance(
    2, "it takes longer to check than the limit of 2 s", "the schema crashes its checker"
)
_FOR_MEDIA = Allowance(
    30, "the file takes longer to read than the limit of 30 s", "the file crashes its decoder"
)


class TokenizerLoop:
    def __init__(
        self, link: GatewayLink, vocabulary: Vocabulary, projector: Projector | None = None
    ) -> None:
        self._link, self._vocabulary, self._projector = link, vocabulary, projector
        self._prompts = PromptTokenizer(vocabulary)
        self._forks = Forks()
        self._good_grammars = deque[tuple[str, str]](maxlen=32)  # agents repeat their tools

    def step(self) -> None:
        # Each is answered before the next begins: the gateway blames a crash on the oldest.
        for task in self._link.receive(bell=self._forks.bell):
            if result := self._begin(task):
                self._link.send(Step((result,)))
        for task, result in self._forks.finished():
            if (
                isinstance(task, CheckGrammar)
                and isinstance(result, GrammarChecked)
                and not task.schema
            ):
                self._good_grammars.append((task.grammar, task.guide))
            self._link.send(Step((result,)))

    def _begin(self, task: Task) -> Result | None:
        """None if a fork will answer."""
        match task:
            case Cancel():
                self._forks.cancel(task)
                return Cancelled(task.id)
            case CheckGrammar() if task.schema:
                # At the top, this would slow each start. After the fork, it would be repeated.
                from worker.tokenizer.values import check_value

                self._forks.start(task, partial(_checked, task, check_value), _FOR_SCHEMA)
            case CheckGrammar() if (task.grammar, task.guide) in self._good_grammars:
                return GrammarChecked(task.id)
            case CheckGrammar():
                if task.guide:
                    _ = self._vocabulary.guidance  # built here, so that it outlives the fork
                self._forks.start(task, partial(self._result, task), _FOR_GRAMMAR)
            case Inspect():
                self._forks.start(task, partial(self._result, task), _FOR_MEDIA)
            case Tokenize() | Detokenize() if work_in(task) > SHORT_WORK:
                self._forks.start(task, partial(self._result, task), _FOR_TEXT)
            case _:
                return self._result(task)
        return None

    def _result(self, task: Task) -> Result:
        try:
            return self._answer(task)
        except ValueError as error:
            return Failure(task.id, str(error), bad_input=True)

    def _answer(self, task: Task) -> Result:
        match task:
            case Tokenize():
                prompts = (
                    self._prompts.tokenize(p, task.add_special, task.spelling) for p in task.prompts
                )
                return Tokenized(task.id, tuple(map(pack, prompts)))
            case Detokenize():
                pieces = [self._pieces(unpack(packed)) for packed in task.sequences]
                texts = (
                    [p for own in pieces for p in own] if task.as_pieces else map(b"".join, pieces)
                )
                return Detokenized(task.id, tuple(texts))
            case CheckGrammar():
                try_grammar(task, self._vocabulary)
                return GrammarChecked(task.id)
            case Inspect() if projector := self._projector:
                content = read_file(task.data, projector.info.modalities)
                # Scaling can fail on an odd shape, and had better do so here than in a worker.
                hollow = isinstance(content, Pixels) and content.is_ordinary
                pieces_of_file = projector.preprocess(content, hollow=hollow).pieces
                return Inspected(task.id, projector.info.fingerprint, pieces_of_file)
            case _:
                raise ValueError(f"a tokenizer takes no {type(task).__name__} task")

    def _pieces(self, tokens: list[int]) -> list[bytes]:
        """The ids in a span of media have no text."""
        self._vocabulary.check([token for token in tokens if token >= NO_TOKEN])
        return [self._vocabulary.piece(token) if token >= 0 else b"" for token in tokens]


def _checked(task: CheckGrammar, check_value: Callable[[str, str], None]) -> Result:
    try:
        check_value(task.schema, task.value)
    except ValueError as error:
        return Failure(task.id, str(error), bad_input=True)
    return GrammarChecked(task.id)
