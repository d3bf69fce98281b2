"""Answer the tasks that need only a vocabulary."""

from protocol.messages import Step
from protocol.results import Detokenized, Failure, GrammarChecked, Result, Tokenized
from protocol.tasks import CheckGrammar, Detokenize, Task, Tokenize
from protocol.tokens import pack, unpack
from worker.engine.vocabulary import Vocabulary
from worker.link import GatewayLink
from worker.tokenizer.grammars import GrammarChecker
from worker.tokenizer.prompts import PromptTokenizer


class TokenizerLoop:
    def __init__(self, link: GatewayLink, vocabulary: Vocabulary) -> None:
        self._link, self._vocabulary = link, vocabulary
        self._prompts = PromptTokenizer(vocabulary)
        self._grammars = GrammarChecker(vocabulary)

    def step(self) -> None:
        # Each is answered before the next begins: the gateway blames a crash on the oldest.
        for task in self._link.receive():
            try:
                result = self._answer(task)
            except ValueError as error:
                result = Failure(task.id, str(error), bad_input=True)
            self._link.send(Step((result,)))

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
                self._grammars.check(task)
                return GrammarChecked(task.id)
            case _:
                raise ValueError(f"a tokenizer takes no {type(task).__name__} task")

    def _pieces(self, tokens: list[int]) -> list[bytes]:
        self._vocabulary.check(tokens)
        return [self._vocabulary.piece(token) for token in tokens]
