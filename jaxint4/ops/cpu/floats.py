"""Loads and stores of the three float types. In registers, all are float32."""

from jaxint4.ops.cpu.ir import F16, F32, I16, I32, Type, Value, Variable

STORAGE = {"float32": F32, "bfloat16": I16, "float16": F16}


def widen(stored: Value) -> Value:
    if stored.type.element == "i16":
        return (stored.cast("zext", I32) << 16).view(F32)
    return stored.cast("fpext", F32)


def narrow(values: Value, dtype: str) -> Value:
    """Rounds to nearest, ties to even."""
    if dtype != "bfloat16":
        return values.cast("fptrunc", STORAGE[dtype])
    bits = values.view(I32)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return (bits & 0x7FFFFFFF > 0x7F800000).choose(bits >> 16 | 0x40, rounded).cast("trunc", I16)


def magnitude(values: Value) -> Value:
    """The bits of each absolute value. They sort as the floats do, with NaN the largest."""
    return values.view(I32) & 0x7FFFFFFF


def load_some(address: Value, kind: Type, count: Value) -> Value:
    """Loads a vector, but reads only the first `count` elements; the rest are zero."""
    fn = address.fn
    source, spare = Variable(address), fn.allocate(kind)
    with fn.when(count < kind.lanes):
        spare.store(Value(fn, kind, "zeroinitializer"))
        fn.copy(spare, address, count.max(0) * kind.size)
        source.set(spare)
    return source.get().load(kind)


def store_row(target: Value, totals: Value, count: Value, dtype: str, lanes: int) -> None:
    """Writes `count` sums to the result. `totals` is readable up to a whole vector."""
    fn, size = target.fn, STORAGE[dtype].size
    with fn.loop(count, lanes) as i:
        values = narrow((totals + i * 4).load(F32 * lanes), dtype)
        with fn.when(count - i >= lanes):
            (target + i * size).store(values)
        with fn.when(count - i < lanes):
            spare = fn.allocate(values.type)
            spare.store(values)
            fn.copy(target + i * size, spare, (count - i) * size)
