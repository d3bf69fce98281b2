"""A model's multi-token prediction (MTP) head, which drafts from the model's hidden states."""

import numpy as np

from protocol.launch.engine import EngineError
from protocol.launch.spec import WorkerSpec
from worker.engine.batch import Batch
from worker.engine.cache import KvCache
from worker.engine.capabilities import head_capabilities
from worker.engine.context import create_context
from worker.engine.engine import Engine
from worker.engine.interface import HostRows, Outputs, States
from worker.engine.library import llama_cpp
from worker.engine.native import Pointer
from worker.engine.plan import Plan
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights


class HeadEngine:
    """A `Head` in a second context, on the model's weights or on a file of its own."""

    def __init__(self, spec: WorkerSpec, model: Engine) -> None:
        self._weights = model.weights
        self.vocabulary = model.vocabulary
        self._model_context = model.context
        if spec.draft_files.draft_has_head:
            spec = spec.draft_spec()
            self._weights = Weights(spec.path, spec.parts(spec.path), (), spec)
            self.vocabulary = Vocabulary(self._weights)
        self._width = self._weights.n_embd_out
        if self._width != model.weights.n_embd_out:
            raise EngineError(f"the MTP head {spec.path} is for a model of another width")
        self.capabilities = capabilities = head_capabilities(model.capabilities)
        self._context = create_context(self._weights, spec, capabilities, head_of=model.context)
        self.cache = KvCache(self._context, capabilities)
        self._states = np.zeros((capabilities.n_ubatch, self._width), np.float32)
        self._batch = Batch(capabilities.n_ubatch, capabilities.n_slots, self._states)
        # Ask for every token's state. Asked for only its outputs', a head gives its first tokens'.
        for context in (self._model_context, self._context):
            llama_cpp.llama_set_embeddings_nextn(context, True, False)

    def model_states(self, n_tokens: int) -> States:
        return self._states_of(self._model_context, n_tokens)

    def head_states(self, n_tokens: int) -> States:
        return self._states_of(self._context, n_tokens)

    def set_states(self, states: list[States]) -> None:
        self._states[: len(states)] = states

    def launch(self, plan: Plan) -> None:
        if status := llama_cpp.llama_decode(self._context, self._batch.fill(plan.chunks)):
            raise EngineError(f"llama.cpp failed to run the MTP head, with status {status}")

    def collect(self) -> Outputs:
        shape = self._batch.n_outputs, self.vocabulary.size
        return HostRows(np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape))

    def _states_of(self, context: Pointer, n: int) -> States:
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_embeddings_nextn(context), (n, self._width)
        )
