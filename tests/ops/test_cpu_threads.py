"""The CPU kernel's pool of threads."""

import concurrent.futures
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops.cpu import processor, threads
from jaxint4.ops.matmul import cpu
from jaxint4.ops.matmul.product import Product

pytestmark = pytest.mark.skipif(
    not processor.host().is_supported, reason="needs Linux on x86-64 with AVX2"
)

# JAX itself cannot run in a forked child, so this drives the pool directly.
FORK = """
import ctypes, os, numpy as np
from jaxint4.ops.cpu import ir, processor, threads

module = ir.Module()
threads.emit_pool(module)
task = ir.Function(module, "task", ir.VOID, ir.PTR, ir.I64)
count = task.arguments[0] + task.arguments[1] * 8
count.store(count.load(ir.I64) + 1)
fn = ir.Function(module, "count_all", ir.VOID, ir.PTR, ir.I64, ir.I64)
fn.call("run", ir.VOID, fn.symbol("task"), *fn.arguments)
address = processor.compile_function(module, "count_all", processor.host())
count_all = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(address)

def each_task_runs_once():
    counts = np.zeros(1001, np.int64)
    for i in range(2000):
        count_all(counts.ctypes.data, len(counts), 1 + i % 7)
    return (counts == 2000).all()

assert each_task_runs_once()
if (child := os.fork()) == 0:
    os._exit(0 if each_task_runs_once() else 1)
assert os.waitpid(child, 0)[1] == 0 and each_task_runs_once()
"""


def compiled(monkeypatch, thread_count, x, weight):
    monkeypatch.setenv("JAXINT4_NUM_THREADS", str(thread_count))
    multiply = jax.jit(lambda x, w: cpu.multiply(x, (w,), Product(False, x.dtype)))
    return multiply.lower(x, weight).compile()


@pytest.fixture(scope="module")
def weight():
    return j4.quantize(np.random.default_rng(0).standard_normal((576, 1536), np.float32), j4.INT4)


@pytest.mark.parametrize(("rows", "calls"), [(1, 400), (200, 8)])
def test_callers_at_once_get_the_bits_of_one_thread(monkeypatch, weight, rows, calls):
    xs = [jnp.asarray(x) for x in np.random.default_rng(1).standard_normal((4, rows, 576), "f4")]
    alone, crowded = (compiled(monkeypatch, count, xs[0], weight) for count in (1, 6))

    def agrees(x):
        expected = np.asarray(alone(x, weight))
        return all(np.array_equal(crowded(x, weight), expected) for _ in range(calls))

    with concurrent.futures.ThreadPoolExecutor(len(xs)) as callers:
        assert all(callers.map(agrees, xs))


def test_idle_workers_sleep(monkeypatch, weight):
    x = jnp.ones((1, 576))
    compiled(monkeypatch, 3, x, weight)(x, weight).block_until_ready()
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.05


def test_a_forked_child_finishes_and_the_process_exits_cleanly():
    done = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("quota", "limit"),
    [(None, 3), ("max 100000\n", 3), ("200000 100000\n", 2), ("50000 100000\n", 1)],
)
def test_the_limit_is_the_cores_this_process_may_use(monkeypatch, tmp_path, quota, limit):
    monkeypatch.setattr(threads, "_CGROUP_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.delenv("JAXINT4_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5})
    assert threads.thread_limit() == limit


@pytest.mark.parametrize("setting", ["0", "-1", "two"])
def test_a_bad_limit_is_refused(monkeypatch, setting):
    monkeypatch.setenv("JAXINT4_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="JAXINT4_NUM_THREADS must be a positive integer"):
        threads.thread_limit()
