"""A thread pool whose overhead is small enough for a product of a few microseconds.

Waking a thread takes longer than a small layer, so a worker spins for a moment after each job
before it sleeps. Each thread starts on its own run of tasks, which keeps its reads sequential,
then steals from the others. The caller waits only for workers that have joined the job, so one
that is asleep, descheduled or lost in a fork costs nothing. A caller that finds the pool in use
works alone.
"""

import os
import pathlib

from jaxint4.ops.cpu.ir import I32, I64, PTR, VOID, Function, Module, Operand, Value, Variable

MAX_THREADS = 64
_CGROUP_QUOTA = pathlib.Path("/sys/fs/cgroup/cpu.max")
_SPIN_CYCLES = 1 << 20  # about 0.4 ms
# Pauses between calls of sched_yield. On a busy machine a yield costs a whole time slice, so the
# caller yields only when a worker seems to have been descheduled.
_WORKER_PAUSES, _CALLER_PAUSES = 64, 1 << 14

# Byte offsets in the pool. The gate holds the job's number in its high half, _OPEN while workers
# may join, and in its low bits how many have joined.
_GATE, _TASK, _JOB, _THREADS, _ROUNDING = range(0, 40, 8)
_BUSY, _STARTED = 128, 136
_OPEN, _JOINED = 1 << 16, (1 << 16) - 1
# Then each thread's own state, its "seat", on separate cache lines.
_SEATS, _SEAT = 256, 256
_NEXT, _END, _ASLEEP, _SEMAPHORE = 0, 8, 128, 136


def thread_limit() -> int:
    """JAXINT4_NUM_THREADS, or else the cores that this process may use."""
    setting = os.environ.get("JAXINT4_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise ValueError(f"JAXINT4_NUM_THREADS must be a positive integer, got {setting!r}.")
    return min(int(setting or min(len(os.sched_getaffinity(0)), _quota())), MAX_THREADS)


def _quota() -> int:
    """The container's CPU quota, in cores. More threads than that would waste it spinning."""
    try:
        quota, period = _CGROUP_QUOTA.read_text().split()
    except OSError:
        return MAX_THREADS
    return MAX_THREADS if quota == "max" else max(1, int(quota) // int(period))


def emit_pool(module: Module) -> None:
    """Defines `run(task, job, tasks, threads)`, which calls `task(job, i)` for each i < tasks."""
    size = _SEATS + _SEAT * MAX_THREADS
    module.declarations["pool"] = (
        f"@pool = internal global [{size} x i8] zeroinitializer, align 128"
    )
    _emit_drain(module)
    _emit_worker(module)
    _emit_run(module)


def _emit_drain(module: Module) -> None:
    fn = Function(module, "drain", VOID, I64)
    pool = fn.symbol("pool")
    task, job = (pool + _TASK).load(PTR), (pool + _JOB).load(PTR)
    threads = (pool + _THREADS).load(I64)
    with fn.loop(threads) as turn:
        seat = _seat((fn.arguments[0] + turn) % threads)
        end = (seat + _END).load(I64)
        with fn.repeat(lambda: _read(seat + _NEXT) < end):
            index = _update("add", seat + _NEXT, 1)
            with fn.when(index < end):
                fn.call(task, VOID, job, index)


def _emit_worker(module: Module) -> None:
    fn = Function(module, "worker", PTR, PTR)
    pool, number = fn.symbol("pool"), fn.arguments[0].cast("ptrtoint", I64)
    seat = _seat(number)
    seen, spins = Variable(fn.const(I64, 0)), Variable(fn.const(I64, 0))
    idle_since = Variable(_clock(fn))
    with fn.repeat(lambda: number > 0):
        gate = _read(pool + _GATE)
        is_new = (gate & _OPEN).differs(0) & (gate >> 32).differs(seen.get())
        is_wanted = is_new & (number < _read(pool + _THREADS))
        with fn.when(is_wanted), fn.when(_compare_and_swap(pool + _GATE, gate, gate + 1)):
            seen.set(gate >> 32)
            # XLA flushes subnormal numbers; a result must not depend on who computed it.
            fn.call("llvm.x86.sse.ldmxcsr", VOID, pool + _ROUNDING)
            fn.call("drain", VOID, number)
            idle_since.set(_clock(fn))
            _update("sub", pool + _GATE, 1)
        has_yielded = _pause(spins, _WORKER_PAUSES)
        with fn.when(has_yielded), fn.when((_clock(fn) - idle_since.get()) // _SPIN_CYCLES > 0):
            _update("xchg", seat + _ASLEEP, 1)
            # A job that opened just now has not seen the flag.
            with fn.when((_read(pool + _GATE) >> 32).differs(gate >> 32)):
                _wake(seat)
            fn.call("sem_wait", I32, seat + _SEMAPHORE)
            idle_since.set(_clock(fn))


def _emit_run(module: Module) -> None:
    fn = Function(module, "run", VOID, PTR, PTR, I64, I64)
    task, job, tasks, threads = fn.arguments
    pool, left = fn.symbol("pool"), Variable(tasks)
    with fn.when(threads > 1), fn.when(_update("xchg", pool + _BUSY, 1).equals(0)):
        _start_workers(threads)
        for offset, value in {_TASK: task, _JOB: job, _THREADS: threads}.items():
            (pool + offset).store(value)
        fn.call("llvm.x86.sse.stmxcsr", VOID, pool + _ROUNDING)
        with fn.loop(threads) as number:
            (_seat(number) + _NEXT).store(tasks * number // threads)
            (_seat(number) + _END).store(tasks * (number + 1) // threads)
        _update("add", pool + _GATE, (1 << 32) + _OPEN)
        with fn.loop(threads, start=1) as number, fn.when(_read(_seat(number) + _ASLEEP) > 0):
            _wake(_seat(number))
        fn.call("drain", VOID, fn.const(I64, 0))
        _update("sub", pool + _GATE, _OPEN)
        spins = Variable(fn.const(I64, 0))
        with fn.repeat(lambda: _read(pool + _GATE) & _JOINED > 0):
            _pause(spins, _CALLER_PAUSES)
        _update("xchg", pool + _BUSY, 0)
        left.set(fn.const(I64, 0))
    with fn.loop(left.get()) as index:
        fn.call(task, VOID, job, index)


def _start_workers(threads: Value) -> None:
    """If the system refuses a thread, the others take its tasks."""
    fn = threads.fn
    started = fn.symbol("pool") + _STARTED
    with fn.loop(threads, start=started.load(I64) + 1) as number:
        fn.call("sem_init", I32, _seat(number) + _SEMAPHORE, fn.const(I32, 0), fn.const(I32, 0))
        handle, argument = fn.allocate(I64), number.cast("inttoptr", PTR)
        fn.call("pthread_create", I32, handle, fn.const(PTR, 0), fn.symbol("worker"), argument)
        started.store(number)


def _wake(seat: Value) -> None:
    with seat.fn.when(_update("xchg", seat + _ASLEEP, 0) > 0):
        seat.fn.call("sem_post", I32, seat + _SEMAPHORE)


def _pause(spins: Variable, per_yield: int) -> Value:
    """Pauses, and yields the core once in `per_yield` calls. Returns whether it yielded."""
    count = spins.get() + 1
    spins.set(count)
    count.fn.call("llvm.x86.sse2.pause", VOID)
    is_due = (count % per_yield).equals(0)
    with count.fn.when(is_due):
        count.fn.call("sched_yield", I32)
    return is_due


def _seat(number: Value) -> Value:
    return number.fn.symbol("pool") + (number * _SEAT + _SEATS)


def _clock(fn: Function) -> Value:
    return fn.call("llvm.readcyclecounter", I64)


def _read(address: Value) -> Value:
    return address.fn.emit(I64, f"load atomic i64, {address} seq_cst, align 8")


def _update(how: str, address: Value, operand: Operand) -> Value:
    """An atomic read-modify-write. Returns the old value."""
    return address.fn.emit(
        I64, f"atomicrmw {how} {address}, {address.fn.const(I64, operand)} seq_cst"
    )


def _compare_and_swap(address: Value, old: Value, new: Value) -> Value:
    """An atomic compare-and-swap. Returns whether it succeeded."""
    pair = address.fn.emit(I64, f"cmpxchg {address}, {old}, {new} seq_cst seq_cst")
    return address.fn.emit(I64, f"extractvalue {{i64, i1}} {pair.name}, 0").equals(old)
