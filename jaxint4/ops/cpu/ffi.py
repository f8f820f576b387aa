"""The bridge from XLA's foreign function interface to the generated code."""

import ctypes
import functools
import hashlib
import os
import pathlib
import re
import threading
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxint4.ops.cpu import floats, processor, threads
from jaxint4.ops.cpu.ir import I32, I64, PTR, VOID, Function, Module
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.cpu.processor import Processor, compile_function

KNOWN_VERSIONS = ((0, 4), (0, 5))
# Byte offsets in the structs of xla/ffi/api/c_api.h, the same in each known version.
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.args.size": 56,
    "CallFrame.args.args": 72,
    "CallFrame.rets.rets": 112,
    "CallFrame.attrs.attrs": 160,
    "InternalExtension.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Buffer.data": 24,
    "Array.size": 8,
    "Array.data": 16,
}
_METADATA_EXTENSION = 1
_registering = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child could inherit the lock held, and wait forever
    _release = _registering.release
    os.register_at_fork(
        before=_registering.acquire, after_in_parent=_release, after_in_child=_release
    )


@functools.cache
def version() -> tuple[int, ...]:
    """The version in jaxlib's own header; empty if there is none to read."""
    try:
        header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_bytes()
    except OSError:
        return ()
    return tuple(map(int, re.findall(rb"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def obstacle(*dtypes: np.dtype) -> str | None:
    """Returns why no generated code can run here on these float types, or None if it can."""
    if not (host := processor.host()).is_supported:
        return f"it needs Linux on x86-64 with AVX2, FMA and F16C, and this is {host.name}"
    if version() not in KNOWN_VERSIONS:
        name = ".".join(map(str, version())) or "unreadable"
        return f"this jaxlib's FFI version ({name}) is not one the CPU kernel knows"
    if odd := [dtype for dtype in dtypes if dtype.name not in floats.STORAGE]:
        return f"the CPU kernel takes float32, bfloat16 and float16, not {odd[0]}"
    return None


def target(prefix: str, emit: Callable[..., None], host: Processor, *settings: Hashable) -> str:
    """Returns the name of a kernel's FFI target, which is compiled on first use.

    `emit(prepare, compute, host, *settings)` writes its two stages, each a function of a job and a
    task's index. The name is the same in every process, so that JAX's compilation cache finds it.
    """
    with _registering:
        return _compiled(prefix, emit, host, settings)


@functools.cache
def _compiled(prefix: str, emit: Callable[..., None], host: Processor, settings: tuple) -> str:
    module = Module()
    stages = [Function(module, name, VOID, PTR, I64) for name in ("prepare", "compute")]
    emit(*stages, host, *settings)
    identity = repr((emit.__module__, emit.__name__, host, settings)).encode()
    name = f"{prefix}_{hashlib.sha256(identity).hexdigest()[:16]}"
    fn = Function(module, "handler", PTR, PTR)
    tasks = fn.symbol("prepare"), fn.symbol("compute")
    fn.call(fn.const(PTR, _launcher()), VOID, fn.arguments[0], *tasks)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        compile_function(module, "handler", host)
    )
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


@functools.cache
def _launcher() -> int:
    """Compiles what all kernels share: it turns a call frame into a job, and runs that."""
    module = Module()
    threads.emit_pool(module)
    fn = Function(module, "launch", VOID, PTR, PTR, PTR)
    frame, prepare, compute = fn.arguments

    extension = (frame + OFFSETS["CallFrame.extension_start"]).load(PTR)
    with fn.when(extension.differs(0)):
        kind = (extension + OFFSETS["InternalExtension.type"]).load(I32)
        with fn.when(kind.equals(_METADATA_EXTENSION)):
            metadata = (extension + OFFSETS["Metadata_Extension.metadata"]).load(PTR)
            fields = "api_version.major_version", "api_version.minor_version", "traits"
            for field, number in zip(fields, (*version(), 0), strict=True):
                (metadata + OFFSETS[f"Metadata.{field}"]).store(fn.const(I32, number))
            fn.emit(VOID, "ret void")

    plan = (frame + OFFSETS["CallFrame.attrs.attrs"]).load(PTR).load(PTR)
    numbers = (plan + OFFSETS["Array.size"]).load(I64)
    operands = (frame + OFFSETS["CallFrame.args.size"]).load(I64)
    record = fn.emit(PTR, f"alloca i64, {numbers + operands + 2}, align 64")
    fn.copy(record, (plan + OFFSETS["Array.data"]).load(PTR), numbers * 8)
    for field, first, count in (("rets.rets", numbers, 2), ("args.args", numbers + 2, operands)):
        buffers = (frame + OFFSETS[f"CallFrame.{field}"]).load(PTR)
        with fn.loop(count) as i:
            data = ((buffers + i * 8).load(PTR) + OFFSETS["Buffer.data"]).load(PTR)
            (record + (first + i) * 8).store(data)

    job = Job(record)
    fn.call("run", VOID, prepare, record, job.blocks * job.block_rows, job.prepare_threads)
    fn.call("run", VOID, compute, record, job.tasks, job.threads)
    return compile_function(module, "launch", Processor("generic", frozenset()))
