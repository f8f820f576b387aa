"""Calibration of a plain JAX model with a scanned stack, routed experts and a left-hand weight."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.calibration.networks import function
from jaxint4.ops.fuse import fuse

RNG = np.random.default_rng(0)
MIX = RNG.normal(size=(64, 64)) * 0.8 ** np.arange(64)[:, None] * RNG.lognormal(size=64) / 2
*BATCHES, HELD_OUT = (RNG.normal(size=(3, 256, 64)) @ MIX).astype(np.float32)
SHAPES = {"stack": (2, 64, 64), "experts": (3, 64, 64), "left": (64, 64)}
TREE = {name: (RNG.normal(size=shape) / 8).astype(np.float32) for name, shape in SHAPES.items()}


def model(p, x):
    chosen = (x[:, 0] > 0).astype(int)  # the third expert is never chosen
    x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["stack"])[0]
    return p["left"] @ jnp.einsum("bd,bdf->fb", x, p["experts"][chosen])


def dense(p, x):
    return x @ p["kernel"]


FUSED = fuse(model, strict=True)


def error(tree, teacher=TREE):
    return float(((FUSED(tree, HELD_OUT) - FUSED(teacher, HELD_OUT)) ** 2).mean())


def test_each_matrix_is_given_its_own_inputs():
    x, students = BATCHES[0], j4.quantize(TREE, fn=model, args=BATCHES[0])
    network = function.Function(TREE, function.Programs(model), students)
    seen = network.inputs((x,), students, (), {"stack[1]", "experts[0]"})
    assert list(seen) == ["stack[0]", "stack[1]", "experts[0]", "experts[1]", "left"]
    after = x + np.tanh(x @ TREE["stack"][0])
    np.testing.assert_allclose(seen["stack[1]"][0], after, atol=1e-4)
    assert np.concatenate(seen["experts[0]"]).any(1).sum() == (x[:, 0] <= 0).sum()
    assert seen["stack[0]"] == []


def test_the_taps_give_each_matrix_its_gradient():
    x, students = BATCHES[0], j4.quantize(TREE, fn=model, args=BATCHES[0])
    network = function.Function(TREE, function.Programs(model), students)
    other = jax.tree.map(lambda w: 1.1 * w, TREE)
    teacher = function.Function(other, network.programs, students)
    found = dict(network.backward((x,), teacher, lambda _, __, x, dy: x.T @ dy))
    wanted = jax.grad(lambda p: ((model(p, x) - model(other, x)) ** 2).sum() / 2)(TREE)
    pairs = {
        "stack[0]": wanted["stack"][0],
        "experts[1]": wanted["experts"][1],
        "left": wanted["left"].T,
    }
    for name, gradient in pairs.items():
        np.testing.assert_allclose(found[name], gradient, rtol=1e-3, atol=1e-3)


def test_the_methods_beat_nearest_on_held_out_inputs():
    options = {"fn": model, "effort": 0.5}
    errors = {"nearest": error(j4.quantize(TREE, fn=model, args=HELD_OUT))}
    for method in ("best", "gptq", "awq"):
        with pytest.warns(UserWarning, match=r"experts\[2\]: no batch multiplies by it"):
            errors[method] = error(j4.calibrate(TREE, j4.INT4, iter(BATCHES), method, **options))
    assert errors["best"] < errors["gptq"] < errors["awq"] < 0.9 * errors["nearest"]


def test_adapted_teachers_are_solved_on_their_bases_grids():
    base = j4.quantize(TREE, fn=model, args=HELD_OUT)
    factors, rest = j4.partition(j4.add_lora(base, 2, fn=model, args=HELD_OUT))
    teacher = j4.combine(jax.tree.map(lambda f: f + 0.02, factors), rest)
    with pytest.warns(UserWarning, match=r"No batch multiplies by experts\[2\]"):
        merged, tuned = (j4.merge_lora(teacher, BATCHES, fn=model, steps=n) for n in (None, 8))
    np.testing.assert_array_equal(merged["stack"].scales, base["stack"].scales)
    assert error(tuned, teacher) <= error(merged, teacher) < 0.7 * error(base, teacher)


@pytest.mark.filterwarnings("ignore:.*no batch multiplies")
@pytest.mark.slow
def test_spare_bits_help_and_a_run_resumes(tmp_path):
    def run(stop=1001, fn=model, **options):
        seen = []

        def progress(done, total):
            seen.append(done)
            if done >= stop:
                raise KeyboardInterrupt

        options |= {"fn": fn, "effort": 0.5, "progress": progress}
        return j4.calibrate(TREE, j4.INT4, BATCHES, **options), seen[0]

    (plain, _), (finer, start) = run(), run(bits=5.5)
    assert (
        np.average(
            [w.bits_per_weight for w in finer.values()], weights=[w.size for w in finer.values()]
        )
        <= 5.5
    )
    assert error(finer) < 0.8 * error(plain)
    with pytest.raises(KeyboardInterrupt):
        run(700, bits=5.5, checkpoint_dir=tmp_path)
    resumed, later = run(bits=5.5, checkpoint_dir=tmp_path)
    assert later > start and jax.tree.all(jax.tree.map(np.array_equal, resumed, finer))
    with pytest.raises(KeyboardInterrupt):  # it measures again, so it stops before any solving
        run(start, fn=lambda p, x: 2 * model(p, x), bits=5.5, checkpoint_dir=tmp_path)
    assert not list(tmp_path.glob("*part*"))


def test_a_function_with_no_gradient_falls_back_and_says_so():
    def looping(p, x):
        return jax.lax.while_loop(
            lambda y: y[0] < 2, lambda y: (y[0] + 1, y[1] @ p["left"]), (0, x)
        )

    with pytest.warns(UserWarning, match="cannot be differentiated.*the method is gptq"):
        assert j4.calibrate(TREE, j4.INT4, BATCHES, fn=looping)["left"].format == j4.INT4
    with pytest.raises(ValueError, match="bits needs gradients"):
        j4.calibrate(TREE, j4.INT4, BATCHES, fn=looping, bits=5)


@pytest.mark.parametrize(("is_noise", "least", "most"), [(True, 0, 0.2), (False, 0.9, 1.001)])
def test_only_a_correction_that_carries_over_is_kept(is_noise, least, most):
    xs, noise = np.random.default_rng(1).normal(size=(2, 2, 48, 64)).astype(np.float32)
    drifts = xs.mT @ (noise if is_noise else xs) / 10
    seen = function._statistics(TREE["left"], list(zip(xs.mT @ xs, drifts, strict=True)), 0.5)
    share = np.linalg.norm(seen.cross) / np.linalg.norm(drifts.sum(0) @ TREE["left"])
    assert least <= share <= most


def test_statistics_are_held_a_stage_at_a_time(monkeypatch):
    monkeypatch.setattr(function, "_MOST_BYTES", 2 * 16 * 64 * 64)
    stages = function._in_parts(dict.fromkeys("abcde", 64), sweeps=1)
    assert list(map(len, stages)) == [2, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "list of batches"),
        ({"data": tuple(BATCHES)}, "list of batches"),
        ({"data": []}, "has none"),
        ({"data": itertools.repeat(HELD_OUT)}, "has more"),
        ({"data": BATCHES, "method": "hqq"}, "method must be"),
        ({"data": BATCHES, "bits": 4.0}, "bits must be"),
        ({"data": BATCHES, "skip": "q_porj"}, "matches nothing"),
        ({"data": [HELD_OUT * np.nan]}, r"stack\[0\] met NaN"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        j4.calibrate(TREE, fn=model, **options)


@pytest.mark.filterwarnings("ignore:.*no batch multiplies")
def test_a_run_with_other_axes_does_not_resume(tmp_path):
    def run(**options):
        return j4.calibrate({"kernel": TREE["left"]}, j4.INT4, BATCHES, "gptq", fn=dense, **options)

    run(axes=0, checkpoint_dir=tmp_path)
    found, wanted = (run(axes=1, checkpoint_dir=x)["kernel"] for x in (tmp_path, None))
    np.testing.assert_array_equal(found.codes(), wanted.codes())


def test_best_does_not_fit_the_noise_of_a_few_gradients():
    tree, few = {"kernel": TREE["left"]}, BATCHES[0][:48]
    best, gptq = (
        np.linalg.norm(
            few
            @ (j4.calibrate(tree, j4.INT4, few, x, fn=dense)["kernel"].dequantize() - TREE["left"])
        )
        for x in ("best", "gptq")
    )
    assert best < 1.03 * gptq


def test_bits_are_refused_where_the_gradient_is_zero():
    with pytest.raises(ValueError, match=r"bits needs gradients.*is zero"):
        j4.calibrate(
            {"kernel": TREE["left"]}, data=BATCHES, fn=lambda *a: dense(*a).argmax(), bits=9
        )
