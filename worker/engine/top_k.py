"""Top-k on the device, for all rows of a step at once. A whole row comes down only when asked for.

llama.cpp's own device samplers build a chain of kernels, and make two downloads, for each row. We
use their hook to add one top-k to the graph and to turn all downloads off, and read the tensors
ourselves. They live until the next decode. The hooks are in shim/sampler_hooks.cpp.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from protocol.launch.engine import EngineError
from worker.engine.interface import N_CANDIDATES, Ids, Logits, Outputs
from worker.engine.library import declare_optional, llama_cpp
from worker.engine.native import Pointer

_missing: list[str] = []


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    function = declare_optional(name, result, *arguments)
    if function is None:
        _missing.append(name)
    return function


_top_k = _declare("ggml_top_k", c_void_p, c_void_p, c_void_p, c_int)
_get_rows = _declare("ggml_get_rows", c_void_p, c_void_p, c_void_p, c_void_p)
_reshape = _declare("ggml_reshape_3d", c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int64)
_n_rows = _declare("ggml_nrows", c_int64, c_void_p)
_n_elements = _declare("ggml_nelements", c_int64, c_void_p)
_set_output = _declare("ggml_set_output", None, c_void_p)
_add_to_graph = _declare("ggml_build_forward_expand", None, c_void_p, c_void_p)
_download = _declare("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_upload = _declare("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
_find_tensor = _declare("ggml_graph_get_tensor", c_void_p, c_void_p, c_char_p)
_buffer_size = _declare("ggml_backend_buffer_get_size", c_size_t, c_void_p)

_OnGraph = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)
_Callback = ctypes.CFUNCTYPE(None)
_attach = _declare("slotpool_hooks_attach", c_void_p, c_void_p, c_int, _Callback, _OnGraph)
_detach = _declare("slotpool_hooks_detach", None, c_void_p, c_int)
_on_inputs = _declare("slotpool_hooks_on_inputs", None, c_void_p, c_int, _Callback)
_keep = _declare("slotpool_hooks_keep", c_void_p, c_void_p, c_int, c_void_p)
_buffer_of = _declare("slotpool_tensor_buffer", c_void_p, c_void_p)


def is_top_k_available() -> bool:
    """Return whether this engine has all functions that `DeviceTopK` needs."""
    return not _missing


class _Tensors(NamedTuple):
    """The addresses of the tensors that we use in one graph. 0 is a null pointer."""

    logits: int = 0
    ids: int = 0
    values: int = 0
    tokens: int = 0  # the graph's input


class DeviceTopK:
    """A top-k in a context's graph. After `collect`, it is also the step's `Outputs`."""

    def __init__(self, context: Pointer, n_sequences: int, n_outputs: int, n_vocab: int) -> None:
        self._context = context
        self._n_vocab = n_vocab
        self._k = min(N_CANDIDATES, n_vocab)
        self._latest = _Tensors()  # of the graph that was built last
        self._collected = _Tensors()  # of the graph whose outputs were read last
        self._ids = np.empty((n_outputs, self._k), np.int32)
        self._values = np.empty((n_outputs, self._k), np.float32)
        self._ids_address = self._ids.ctypes.data
        self._values_address = self._values.ctypes.data
        self.best: tuple[Ids, Logits] | None = None
        self._n_sequences = n_sequences
        self._callbacks = _Callback(self._forget_graph), _OnGraph(self._add_top_k)
        self._hooks = _attach(context, n_sequences, *self._callbacks)
        if not self._hooks:
            raise EngineError("llama.cpp cannot sample on this device")

    def detach(self) -> None:
        """Take the top-k out of the graph, so that whole rows come down again."""
        _detach(self._context, self._n_sequences)

    def collect(self, n_rows: int) -> None:
        """Wait for the step, and download each row's candidates into `best`."""
        if not self._latest.logits or _n_rows(self._latest.logits) != n_rows:
            raise EngineError("llama.cpp spread a step's outputs over several passes")
        self._download_best(self._latest, n_rows)

    def row(self, index: int) -> Logits:
        row = np.empty(self._n_vocab, np.float32)
        _download(self._collected.logits, row.ctypes.data, index * row.nbytes, row.nbytes)
        return row

    def decode_ahead(
        self,
        decode: Callable[[], None],
        n_rows: int,
        n_tokens: int,
        pick: Callable[[Outputs], list[int]],
    ) -> None:
        """Begin the next decode while the last still runs, and give it its tokens late.

        llama.cpp needs none to find cells, build a graph and fill masks. Then it asks each token's
        sampler for inputs. On the last such call we wait for the device, pick, and write them in.
        """
        # A new graph overwrites the old one's descriptions, but not yet their data.
        kept = (_keep(self._hooks, place, tensor) for place, tensor in enumerate(self._latest[:3]))
        running = _Tensors(*kept)
        storage = _storage(self._latest.ids)
        tokens = (c_int32 * n_tokens)()
        was_asked = False
        error: BaseException | None = None

        def on_last_input() -> None:
            nonlocal was_asked, error
            was_asked = True
            try:
                if _storage(self._latest.ids) != storage:
                    raise EngineError("llama.cpp moved a step's outputs before they were read")
                self._download_best(running, n_rows)
                if picked := pick(self):
                    tokens[:] = [*picked]
                    _upload(self._latest.tokens, tokens, 0, 4 * n_tokens)
            except BaseException as caught:  # it could not cross llama.cpp's frames
                error = caught

        callback = _Callback(on_last_input)
        _on_inputs(self._hooks, n_tokens, callback)
        try:
            decode()
        finally:
            _on_inputs(self._hooks, 0, _Callback())
        if error is not None:
            raise error
        if not was_asked:
            raise EngineError("llama.cpp did not ask for the tokens")

    def _download_best(self, tensors: _Tensors, n_rows: int) -> None:
        self._collected = tensors
        self.best = self._ids[:n_rows], self._values[:n_rows]
        llama_cpp.llama_synchronize(self._context)
        if n_rows:
            _download(tensors.ids, self._ids_address, 0, 4 * n_rows * self._k)
            _download(tensors.values, self._values_address, 0, 4 * n_rows * self._k)

    def _forget_graph(self) -> None:
        self._latest = _Tensors()

    def _add_top_k(self, context: Pointer, graph: Pointer, logits: Pointer) -> None:
        """Add the top-k of all rows to a new graph."""
        n_rows = _n_rows(logits)
        n_vocab = _n_elements(logits) // n_rows if n_rows else self._n_vocab
        ids = _top_k(context, logits, self._k)
        values = _get_rows(context, _reshape(context, logits, 1, n_vocab, n_rows), ids)
        for tensor in (logits, ids, values):
            _set_output(tensor)
        _add_to_graph(graph, values)
        self._latest = _Tensors(logits, ids, values, _find_tensor(graph, b"inp_tokens"))


def _storage(tensor: int) -> tuple[int, int]:
    """Return the address and the size of a tensor's buffer."""
    buffer = _buffer_of(tensor)
    return buffer, _buffer_size(buffer)
