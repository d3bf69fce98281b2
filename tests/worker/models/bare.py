"""llama.cpp with no server around it, to judge a converted file by itself."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from worker.engine import native
from worker.engine.library import llama_cpp
from worker.models.convert.weights import Floats

N_CTX = 512


class Bare:
    def __init__(self, model: Any, context: Any) -> None:
        self.model, self.context = model, context
        self.vocab: Any = llama_cpp.llama_model_get_vocab(model)

    def tokenize(self, text: str) -> list[int]:
        raw = text.encode()
        room = (llama_cpp.llama_token * (len(raw) + 8))()
        count = llama_cpp.llama_tokenize(self.vocab, raw, len(raw), room, len(room), True, True)
        return list(room[:count])

    def ends(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.vocab, token))

    def logits(self, tokens: Sequence[int]) -> Floats:
        self._decode(tokens)
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return np.array(logits[: llama_cpp.llama_vocab_n_tokens(self.vocab)], np.float32)

    def pooled(self, tokens: Sequence[int], size: int) -> Floats:
        self._decode(tokens)
        return np.array(llama_cpp.llama_get_embeddings_seq(self.context, 0)[:size], np.float32)

    def greedy(self, prompt: str, count: int) -> list[int]:
        tokens = self.tokenize(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens).argmax()))
        return tokens[-count:]

    def adapt(self, lora: Path) -> None:
        adapter = llama_cpp.llama_adapter_lora_init(self.model, bytes(lora))
        assert adapter
        adapters: Any = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
        llama_cpp.llama_set_adapters_lora(self.context, adapters, 1, (ctypes.c_float * 1)(1.0))

    def _decode(self, tokens: Sequence[int]) -> None:
        if memory := llama_cpp.llama_get_memory(self.context):
            llama_cpp.llama_memory_clear(memory, True)
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        assert llama_cpp.llama_decode(self.context, batch) == 0


@contextmanager
def load(path: Path, *, embeddings: bool = False) -> Iterator[Bare]:
    native.start()
    model_params = llama_cpp.llama_model_default_params()
    model_params.n_gpu_layers = 0
    model = llama_cpp.llama_model_load_from_file(bytes(path), model_params)
    assert model
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = N_CTX
    params.n_threads = params.n_threads_batch = 1
    params.embeddings = embeddings
    context = llama_cpp.llama_init_from_model(model, params)
    assert context
    try:
        yield Bare(model, context)
    finally:
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)
