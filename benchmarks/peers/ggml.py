"""Times llama.cpp's Q4_0 product, through ggml's own libraries, for `cpu_matmul.py`.

The weights go into ggml's repacked buffer, as they do when llama.cpp loads a model, and each
product includes its rounding of float32 activations to Q8_0.
"""

import ctypes
import functools
import itertools
import os
import pathlib
import time
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

F32, Q4_0 = 0, 2


class _Settings(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES = {
    "init": (c_void_p, _Settings),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
_IGNORE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class Q4Weights:
    """Copies of one weight [inputs, outputs] in Q4_0."""

    def __init__(self, folder: pathlib.Path, weight: np.ndarray, copies: int) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._call("log_set", _IGNORE, None)
        self._weight, self._backend = weight, self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, len(os.sched_getaffinity(0)))
        rows, blocks = np.ascontiguousarray(weight.T), np.empty(weight.size, np.uint8)
        addresses = rows.ctypes.data, blocks.ctypes.data
        size = self._call("quantize_chunk", Q4_0, *addresses, 0, *rows.shape, None)
        context = self._context()
        tensors = [self._call("new_tensor_2d", context, Q4_0, *weight.shape) for _ in range(copies)]
        self._call("backend_alloc_ctx_tensors_from_buft", context, self._repacked())
        for tensor in tensors:
            self._call("backend_tensor_set", tensor, blocks.ctypes.data, 0, size)
        self._tensors = tensors

    def products(self, x: np.ndarray, count: int) -> Callable[[], float]:
        """Returns a function that times a graph of the next `count` products, per product."""
        context, x = self._context(), np.ascontiguousarray(x, np.float32)
        source = self._call("new_tensor_2d", context, F32, *x.shape[::-1])
        graphs = []
        for weights in itertools.batched(self._tensors[len(self._tensors) % count :], count):
            graphs.append(self._call("new_graph", context))
            for weight in weights:
                product = self._call("mul_mat", context, weight, source)
                self._call("build_forward_expand", graphs[-1], product)
        plain = self._call("backend_cpu_buffer_type")
        self._call("backend_alloc_ctx_tensors_from_buft", context, plain)
        self._call("backend_tensor_set", source, x.ctypes.data, 0, x.nbytes)
        for graph in graphs:  # so that no turn pays for the first touch of its results
            self._call("backend_graph_compute", self._backend, graph)
        result, expected = np.empty((len(x), self._weight.shape[1]), np.float32), x @ self._weight
        self._call("backend_tensor_get", product, result.ctypes.data, 0, result.nbytes)
        assert np.linalg.norm(result - expected) < 0.15 * np.linalg.norm(expected)
        return functools.partial(self._time, itertools.cycle(graphs), count)

    def _time(self, graphs: Any, count: int) -> float:
        start = time.perf_counter()
        self._call("backend_graph_compute", self._backend, next(graphs))
        return (time.perf_counter() - start) / count

    def _repacked(self) -> int:
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self._call("backend_reg_get_proc_address", self._call("backend_cpu_reg"), name)
        device = self._call("backend_get_device", self._backend)
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        for kind in itertools.takewhile(bool, kinds):
            if self._call("backend_buft_name", kind) == b"CPU_REPACK":
                return kind
        raise ValueError("This ggml was built without GGML_CPU_REPACK, its fastest Q4_0 product.")

    def _context(self) -> int:
        return self._call("init", _Settings(64 << 20, None, True))

    def _call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        return function(*arguments)
