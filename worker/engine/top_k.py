"""Top-k on the device, for all rows of a step at once. A whole row comes down only when asked for.

llama.cpp's own device samplers build a chain of kernels, and make two downloads, for each row. We
use their hook to add one top-k to the graph and to turn all downloads off, and read the tensors
ourselves. They live until the next decode.
"""

import ctypes
from ctypes import c_bool, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import llama_cpp
import numpy as np

from worker.engine.interface import N_CANDIDATES, Ids, Logits
from worker.engine.native import EngineError, Pointer, ggml

_top_k = ggml("top_k", c_void_p, c_void_p, c_void_p, c_int)
_get_rows = ggml("get_rows", c_void_p, c_void_p, c_void_p, c_void_p)
_reshape = ggml("reshape_3d", c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int64)
_keep = ggml("set_output", None, c_void_p)
_add_to_graph = ggml("build_forward_expand", None, c_void_p, c_void_p)
_download = ggml("backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)

_Init = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_uint32)
_Apply = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)
_Reset = ctypes.CFUNCTYPE(None, c_void_p)
_pointer_at = c_void_p.from_address


class GgmlTensor(ctypes.Structure):
    """The start of struct ggml_tensor."""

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
    )


class _SamplerCalls(ctypes.Structure):
    """struct llama_sampler_i."""

    _fields_ = (
        ("on_the_host", c_void_p * 6),
        ("backend_init", _Init),
        ("backend_accept", c_void_p),
        ("backend_apply", _Apply),
        ("backend_set_input", c_void_p),
        ("backend_reset", _Reset),
        ("copy_state", c_void_p),
    )


def _download_nothing(_sampler: int, _context: int, _graph: int, data: int) -> None:
    _pointer_at(data).value = None  # llama_sampler_data's first field is the row of logits


class DeviceTopK:
    def __init__(self, context: Pointer, n_sequences: int, n_outputs: int, n_vocab: int) -> None:
        self._n_vocab, self._k = n_vocab, min(N_CANDIDATES, n_vocab)
        self._logits = self._ids = self._values = 0  # tensors of the latest graph
        self._n_rows = 0  # of that graph
        shape = n_outputs, self._k
        self._room = np.empty(shape, np.int32), np.empty(shape, np.float32)
        self._addresses = [array.ctypes.data for array in self._room]
        self.best: tuple[Ids, Logits] | None = None
        ready = _Init(lambda *_: True)
        self._calls = (
            _SamplerCalls(
                backend_init=ready,
                backend_apply=_Apply(self._add_once),
                backend_reset=_Reset(self._forget),
            ),
            _SamplerCalls(backend_init=ready, backend_apply=_Apply(_download_nothing)),
        )
        make = llama_cpp.llama_cpp._lib["llama_sampler_init"]
        make.restype, make.argtypes = llama_cpp.llama_sampler_p_ctypes, (c_void_p, c_void_p)
        # An output of a sequence with no sampler would bring all rows down.
        for sequence in range(n_sequences):
            chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_params(True))
            calls = self._calls[min(sequence, 1)]
            llama_cpp.llama_sampler_chain_add(chain, make(ctypes.addressof(calls), None))
            if not llama_cpp.llama_set_sampler(context, sequence, chain):
                raise EngineError("llama.cpp cannot sample on this device")

    def read(self, n_rows: int) -> None:
        """Call after a synchronisation."""
        if n_rows != self._n_rows:
            raise EngineError("llama.cpp spread a step's outputs over several passes")
        if n_rows:
            _download(self._ids, self._addresses[0], 0, 4 * n_rows * self._k)
            _download(self._values, self._addresses[1], 0, 4 * n_rows * self._k)

    def row(self, index: int) -> Logits:
        row = np.empty(self._n_vocab, np.float32)
        _download(self._logits, row.ctypes.data, index * row.nbytes, row.nbytes)
        return row

    def _forget(self, _sampler: int) -> None:
        self._logits = 0

    def _add_once(self, sampler: int, context: int, graph: int, data: int) -> None:
        """The row on offer is a view of a padded copy of the logits, or in a trial a bare one."""
        padded = GgmlTensor.from_address(_pointer_at(data).value or 0).view_src
        if padded and not self._logits:
            self._logits = GgmlTensor.from_address(padded).src[0]
            n_vocab, n_rows = GgmlTensor.from_address(self._logits).ne[:2]
            self._n_rows, self.best = n_rows, (self._room[0][:n_rows], self._room[1][:n_rows])
            self._ids = _top_k(context, self._logits, self._k)
            singly = _reshape(context, self._logits, 1, n_vocab, n_rows)
            self._values = _get_rows(context, singly, self._ids)
            for tensor in (self._logits, self._ids, self._values):
                _keep(tensor)
            _add_to_graph(graph, self._values)
        _download_nothing(sampler, context, graph, data)
