"""Top-k on the device, for all rows of a step at once. A whole row comes down only when asked for.

llama.cpp's own device samplers build a chain of kernels, and make two downloads, for each row. We
use their hook to add one top-k to the graph and to turn all downloads off, and read the tensors
ourselves. They live until the next decode.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

import llama_cpp
import numpy as np

from worker.engine.interface import N_CANDIDATES, Ids, Logits, Outputs
from worker.engine.native import EngineError, Pointer, ggml

_top_k = ggml("top_k", c_void_p, c_void_p, c_void_p, c_int)
_get_rows = ggml("get_rows", c_void_p, c_void_p, c_void_p, c_void_p)
_reshape = ggml("reshape_3d", c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int64)
_set_output = ggml("set_output", None, c_void_p)
_add_to_graph = ggml("build_forward_expand", None, c_void_p, c_void_p)
_download = ggml("backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_upload = ggml("backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
_find_tensor = ggml("graph_get_tensor", c_void_p, c_void_p, c_char_p)
_buffer_size = ggml("backend_buffer_get_size", c_size_t, c_void_p)

_Init = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_uint32)
_Apply = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)
_Hook = ctypes.CFUNCTYPE(None, c_void_p)
_pointer_at = c_void_p.from_address


class GgmlTensor(ctypes.Structure):
    """The layout of ggml's `struct ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


class _SamplerCalls(ctypes.Structure):
    """The layout of llama.cpp's `struct llama_sampler_i`."""

    _fields_ = (
        ("on_the_host", c_void_p * 6),
        ("backend_init", _Init),
        ("backend_accept", c_void_p),
        ("backend_apply", _Apply),
        ("backend_set_input", _Hook),
        ("backend_reset", _Hook),
        ("copy_state", c_void_p),
    )


def _download_nothing(_sampler: int, _context: int, _graph: int, data: int) -> None:
    _pointer_at(data).value = None  # llama_sampler_data's first field is the row of logits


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
        ready = _Init(lambda *_: True)
        # The sampler of sequence 0 adds the top-k. The others only turn their downloads off.
        self._calls = (
            _SamplerCalls(
                backend_init=ready,
                backend_apply=_Apply(self._add_top_k_once),
                backend_reset=_Hook(self._forget_graph),
            ),
            _SamplerCalls(backend_init=ready, backend_apply=_Apply(_download_nothing)),
        )
        make = llama_cpp.llama_cpp._lib["llama_sampler_init"]
        make.restype = llama_cpp.llama_sampler_p_ctypes
        make.argtypes = (c_void_p, c_void_p)
        self._chains = []
        for sequence in range(n_sequences):
            chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_params(True))
            calls = self._calls[min(sequence, 1)]
            llama_cpp.llama_sampler_chain_add(chain, make(ctypes.addressof(calls), None))
            self._chains.append(chain)
        # An output of a sequence with no sampler would bring all rows down.
        for sequence, chain in enumerate(self._chains):
            if not llama_cpp.llama_set_sampler(context, sequence, chain):
                raise EngineError("llama.cpp cannot sample on this device")

    def detach(self) -> None:
        """Take the top-k out of the graph, so that whole rows come down again."""
        for sequence in range(len(self._chains)):
            llama_cpp.llama_set_sampler(self._context, sequence, None)

    def collect(self, n_rows: int) -> None:
        """Wait for the step, and download each row's candidates into `best`."""
        if GgmlTensor.from_address(self._latest.logits).ne[1] != n_rows:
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
        kept = [GgmlTensor.from_buffer_copy(GgmlTensor.from_address(at)) for at in self._latest[:3]]
        for tensor in kept:
            tensor.view_src = None
        running = _Tensors(*map(ctypes.addressof, kept))
        storage = _storage(self._latest.ids)
        tokens = (c_int32 * n_tokens)()
        n_calls_left = n_tokens
        error: BaseException | None = None

        def on_input(_sampler: int) -> None:
            nonlocal n_calls_left, error
            n_calls_left -= 1
            if n_calls_left != 0:
                return
            try:
                if _storage(self._latest.ids) != storage:
                    raise EngineError("llama.cpp moved a step's outputs before they were read")
                self._download_best(running, n_rows)
                if picked := pick(self):
                    tokens[:] = [*picked]
                    _upload(self._latest.tokens, tokens, 0, 4 * n_tokens)
            except BaseException as caught:  # it could not cross llama.cpp's frames
                error = caught

        self._set_input_hook(_Hook(on_input))
        try:
            decode()
        finally:
            self._set_input_hook(_Hook())
        if error is not None:
            raise error
        if n_calls_left > 0:
            raise EngineError("llama.cpp did not ask for the tokens")

    def _set_input_hook(self, hook: Pointer) -> None:
        for calls in self._calls:
            calls.backend_set_input = hook

    def _download_best(self, tensors: _Tensors, n_rows: int) -> None:
        self._collected = tensors
        self.best = self._ids[:n_rows], self._values[:n_rows]
        llama_cpp.llama_synchronize(self._context)
        if n_rows:
            _download(tensors.ids, self._ids_address, 0, 4 * n_rows * self._k)
            _download(tensors.values, self._values_address, 0, 4 * n_rows * self._k)

    def _forget_graph(self, _sampler: int) -> None:
        self._latest = _Tensors()

    def _add_top_k_once(self, sampler: int, context: int, graph: int, data: int) -> None:
        """Add the top-k of all rows to a new graph, when llama.cpp first asks to sample a row.

        That row is a view of a padded copy of the logits. In a trial graph it is a bare tensor.
        """
        padded = GgmlTensor.from_address(_pointer_at(data).value or 0).view_src
        if padded and not self._latest.logits:
            logits = GgmlTensor.from_address(padded).src[0]
            n_vocab, n_rows = GgmlTensor.from_address(logits).ne[:2]
            ids = _top_k(context, logits, self._k)
            values = _get_rows(context, _reshape(context, logits, 1, n_vocab, n_rows), ids)
            for tensor in (logits, ids, values):
                _set_output(tensor)
            _add_to_graph(graph, values)
            self._latest = _Tensors(logits, ids, values, _find_tensor(graph, b"inp_tokens"))
        _download_nothing(sampler, context, graph, data)


def _storage(tensor: int) -> tuple[int, int]:
    """Return the address and the size of a tensor's buffer."""
    buffer = GgmlTensor.from_address(tensor).buffer
    return buffer, _buffer_size(buffer)
