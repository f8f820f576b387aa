"""Each way of reading a weight, against the same function on the dequantized weight."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxint4 as j4
from jaxint4.ops.fuse import fuse, weight_uses

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 64)).astype(np.float32)
QUICK = {"xla_backend_optimization_level": 0}
IDS = np.array([2, 0, 1, 2, 2, 0], np.int32)


def normal(*shape):
    return (RNG.normal(size=shape) / 8).astype(np.float32)


def adapted(tree, **options):
    """Returns random factors, and the rest."""
    add = functools.partial(j4.add_lora, rank=2, compute_dtype=jnp.float32, **options)
    shapes, rest = jax.eval_shape(lambda tree: j4.partition(add(tree)), tree)
    rest = jax.tree.structure(rest).unflatten(jax.tree.leaves(tree))
    return jax.tree.map(lambda f: normal(*f.shape), shapes), rest


def close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-4), got, want)


def check(fn, tree, *args, gradient=False, strict=True):
    """Values with adapters; and gradients, in the factors and the first argument."""
    factors, rest = adapted(tree, layers="*")

    def run(apply):
        def loss(factors, x, rest):
            y = apply(j4.combine(factors, rest), x, *args[1:])
            return jnp.sin(y).sum(), y

        function = jax.value_and_grad(loss, (0, 1), has_aux=True) if gradient else loss
        return jax.jit(function, compiler_options=QUICK)(factors, args[0], rest)

    close(run(fuse(fn, strict)), run(lambda w, *a: fn(j4.dequantize(w), *a)))


@jax.custom_jvp
def steep(x, w):
    return x @ w


steep.defjvp(lambda p, t: (steep(*p), 7 * t[0] @ p[1] + 3 * p[0] @ t[1]))


@jax.custom_vjp
def clipped(x, w):
    return x @ w


clipped.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda kept, g: (jnp.clip(g @ kept[1].T, 0), 2 * kept[0].T @ g)
)


def layers(w, x, _, **options):
    return lax.scan(lambda x, one: (jnp.tanh(x @ one), x.sum()), x, w, **options)[0]


def conv(strides, padding, layout=("NHWC", "HWIO", "NHWC")):
    def run(w, x, _):
        image = x.reshape(1, 6, 4, 16) if layout[0] == "NHWC" else x.reshape(1, 16, 6, 4)
        return lax.conv_general_dilated(image, w, strides, padding, dimension_numbers=layout)

    return run


def einsum(formula, *shape):
    return lambda w, x, _: jnp.einsum(formula, x.reshape(shape), w)


# Each is the weight's shape, the axes that are contracted, the stack's rank, and the function.
CASES = {
    "left hand": ((40, 64), (1,), 0, lambda w, x, _: w @ x.T),
    "both ways": ((64, 40), (0,), 0, lambda w, x, _: jnp.tanh(x @ w) @ w.T),
    "heads out": ((64, 4, 8), (0,), 0, einsum("bd,dhk->hbk", 6, 64)),
    "heads in, reversed": ((4, 16, 8), (0, 1), 0, einsum("bkh,hkd->bd", 6, 16, 4)),
    "inputs in the middle": ((3, 64, 8), (1,), 0, einsum("bd,ndh->bnh", 6, 64)),
    "reshaped": ((64, 32), (0,), 0, lambda w, x, _: jnp.tensordot(x, w.reshape(64, 4, 8), 1)),
    "split": (
        (64, 24), (0,), 0, lambda w, x, _: x @ jnp.split(w, 3, 1)[1] + x[:, 3:] @ w[3:, ::3],
    ),
    "tied table": ((40, 64), (1,), 0, lambda w, x, i: (w[i - 1] + w[:6] + w[i[0]] + x) @ w.T),
    "batched experts": ((3, 64, 8), (1,), 1, einsum("ebd,edf->ebf", 3, 2, 64)),
    "indexed experts": ((3, 64, 8), (1,), 1, lambda w, x, i: x @ w[i[0]] + x @ w[1] + x @ [*w][2]),
    "gathered experts": ((3, 64, 8), (1,), 1, lambda w, x, i: jnp.einsum("bd,bdf->bf", x, w[i])),
    "many gathered": (
        (3, 64, 8), (1,), 1,
        lambda w, x, i: jnp.einsum("bd,bkdf->bkf", x, jnp.take(w, jnp.stack([i, i // 2], 1), 0)),
    ),
    "vmapped index": ((3, 64, 8), (1,), 1, lambda w, x, i: jax.vmap(lambda x, i: x @ w[i])(x, i)),
    "ragged": ((3, 64, 8), (1,), 1, lambda w, x, i: lax.ragged_dot(x, w, jnp.array([3, 0, 2]))),
    "scan": ((3, 64, 64), (1,), 1, lambda w, x, i: layers(w, x, i, reverse=True)),
    "scan of some": ((3, 64, 64), (1,), 1, lambda w, x, i: layers(w[1:], x, i)),
    "nested scans": (
        (2, 2, 64, 64), (2,), 2,
        lambda w, x, i: lax.scan(lambda x, w: (jax.checkpoint(layers)(w, x, i), None), x, w)[0],
    ),
    "fori": ((3, 64, 64), (1,), 1, lambda w, x, _: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x)),
    "cond": ((64, 64), (0,), 0, lambda w, x, i: lax.cond(i[0] > 0, jnp.dot, lambda x, _: x, x, w)),
    "custom_jvp": ((64, 8), (0,), 0, lambda w, x, _: steep(x, w)),
    "custom_vjp": (
        (3, 64, 64), (1,), 1,
        lambda w, x, _: lax.scan(lambda x, w: (clipped(x, w), None), x, w)[0],
    ),
    "stop_gradient": ((64, 8), (0,), 0, lambda w, x, _: x @ w + x @ lax.stop_gradient(w)),
    "own matmul": ((64, 8), (0,), 0, lambda w, x, _: j4.matmul(x, w)),
    "patches": ((2, 2, 16, 8), (0, 1, 2), 0, conv((2, 2), "VALID")),
    "padded patches": ((8, 16, 2, 3), (1, 2, 3), 0, conv((4, 3), "SAME", ("NCHW", "OIHW", "NCHW"))),
}  # fmt: skip
DIFFERENTIATED = (
    "tied table",
    "many gathered",
    "nested scans",
    "custom_jvp",
    "custom_vjp",
    "stop_gradient",
)


@pytest.mark.parametrize("case", CASES)
def test_axes_are_found_and_the_use_is_fused(case):
    shape, axes, stack, fn = CASES[case]
    weight = j4.quantize(normal(*shape), fn=fn, args=(X, IDS))
    assert len(weight.stack_shape) == stack
    assert weight.in_axes == tuple(axis - stack for axis in axes)
    check(fn, weight, X, IDS, gradient=case in DIFFERENTIATED)


@pytest.mark.parametrize("formula", ["bd,edf->bef", "bed,edf->bf", "bf,edf->ebd"])
def test_a_stack_may_be_free_summed_or_transposed(formula):
    x = normal(*[{"b": 2, "d": 64, "e": 3, "f": 8}[axis] for axis in formula.partition(",")[0]])
    check(lambda w, x: jnp.einsum(formula, x, w), j4.quantize(normal(3, 64, 8)), x)


def test_input_axes_given_in_reverse():
    weight = j4.quantize(normal(4, 16, 8), axes=(1, 0))
    check(einsum("bhk,hkd->bd", 6, 4, 16), weight, X, IDS)


@pytest.mark.parametrize("case", ["heads out", "tied table", "scan", "inputs in the middle"])
def test_adapters_on_float_weights(case):
    shape, _, _, fn = CASES[case]
    weight = j4.combine(*adapted(normal(*shape), fn=fn, args=(X, IDS)))
    close(fuse(fn, strict=True)(weight, X, IDS), fn(j4.dequantize(weight), X, IDS))


def test_while_loops_alone_and_under_vmap():
    def fn(w, x):
        def one(row, steps):
            step = lambda c: (c[0] + 1, jnp.tanh(c[1] @ c[2]), c[2])  # noqa: E731
            return lax.while_loop(lambda c: c[0] < steps, step, (0, row, w))[1]

        return jax.vmap(one)(x, IDS) + one(x, 2)

    check(fn, j4.quantize(normal(64, 64), fn=fn, args=X), X)


def test_indices_out_of_range_act_as_on_floats():
    def fn(tree, ids):
        table, stack = tree
        experts = jnp.take(stack, ids, 0, fill_value=0)
        return table[ids], jnp.take(table, ids, 0), jnp.einsum("d,bdf->bf", X[0], experts)

    tree = j4.quantize(normal(5, 64), axes=1), j4.quantize(normal(5, 64, 8))
    ids = jnp.array([4, 7, -2, -9])
    close(fuse(fn, strict=True)(tree, ids), fn(j4.dequantize(tree), ids))


UNFUSED = {
    "operand of mul": ((64, 8), lambda w, x, _: x @ (w * w).T.T),
    "reshape mixes": ((64, 8), lambda w, x, _: x[:, :32] @ w.reshape(-1).reshape(32, 16)),
    "indexed along the axis": ((64, 8), lambda w, x, i: w[i] + x[:, :8]),
    "contracts other axes": ((64, 8), lambda w, x, _: jnp.einsum("df,bd->bdf", w, x)),
    "not a product of patches": ((3, 3, 16, 8), conv((1, 1), "SAME")),
    "changed by a loop": (
        (64, 8),
        lambda w, x, _: x @ lax.fori_loop(0, 2, lambda _, w: w[::-1], w),
    ),
    "scanned along": ((64, 8), lambda w, x, _: lax.map(jnp.sin, w) * x.sum()),
}


@pytest.mark.parametrize("why", UNFUSED)
def test_no_fused_form_warns_by_name_or_raises(why):
    shape, fn = UNFUSED[why]
    tree = {"up": j4.quantize(normal(*shape), axes=range(len(shape) - 1))}

    def model(tree, x, ids):
        return fn(tree["up"], x, ids)

    with pytest.warns(j4.SlowPathWarning, match=f"up is dequantized.*{why}"):
        check(model, tree, X, IDS, strict=False)
    with warnings.catch_warnings(record=True) as again:
        warnings.simplefilter("always")
        fuse(model)(tree, X, IDS)
    assert not again
    with pytest.raises(ValueError, match=f"up has a use with no fused form.*{why}"):
        fuse(model, strict=True)(tree, X, IDS)
    assert not all(use.fused for use in weight_uses(tree, model, (X, IDS))["up"])


def test_uses_are_listed_from_shapes_alone():
    fn = CASES["tied table"][3]
    table = jax.eval_shape(lambda: j4.quantize(jnp.ones((40, 64)), axes=1))
    (uses,) = weight_uses(table, fn, (jax.ShapeDtypeStruct((6, 64), jnp.float32), IDS)).values()
    assert [(use.kind, use.rows, use.fused) for use in uses] == [
        ("lookup", 6, True), ("lookup", 6, True), ("lookup", 1, True), ("product", 6, True),
    ]  # fmt: skip


def test_a_named_implementation_is_kept():
    fn = fuse(lambda w, x: j4.matmul(x, w, implementation="tpu"))
    with pytest.raises(ValueError, match="cannot run on cpu"):
        fn(j4.quantize(normal(64, 8)), X)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: X @ w,
        lambda w: w[IDS],
        lambda w: lax.scan(lambda x, _: (x @ w.T, None), X, length=2)[0],
    ],
    ids=["product", "lookup", "scan"],
)
def test_scales_have_the_gradient_that_the_dense_weight_gives_them(use):
    weight = j4.quantize(normal(64, 64), axes=1)

    def gradient(run):
        def loss(scales):
            return (run(dataclasses.replace(weight, scales=scales)) ** 2).sum()

        return jax.jit(jax.grad(loss))(weight.scales.astype("float32"))

    wanted = gradient(lambda w: use(w.dequantize()))
    assert np.abs(wanted).max() > 1
    np.testing.assert_allclose(gradient(fuse(use, strict=True)), wanted, rtol=1e-3, atol=1e-3)


def test_a_gradient_of_scales_through_a_custom_rule_is_refused():
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, g: (g @ kept[1].T, kept[0].T @ g))
    weight, run = j4.quantize(normal(64, 64)), fuse(lambda w: product(X, w).sum())
    with pytest.raises(ValueError, match="scales of argument 0 cannot be differentiated"):
        jax.grad(lambda scales: run(dataclasses.replace(weight, scales=scales)))(weight.scales)
