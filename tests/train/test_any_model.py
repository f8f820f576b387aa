"""Training and merging unmodified Flax and plain JAX models."""

import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxint4 as j4

pytestmark = pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(1, 2, (6, 16, 64)).astype(np.float32)
BATCHES = [{"x": x, "more": {"y": x[:, :4], "task": "copy", "weight": 1.0}} for x in X]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(64)(x))
        return nn.Dense(4)(nn.Dropout(0.5, deterministic=not train)(x))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(64, 64, rngs=rngs), nnx.Linear(64, 4, rngs=rngs)
        self.norm = self.again = nnx.BatchNorm(64, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(self.again(1 + self.norm(self.up(x)))))


def error(y, batch):
    assert batch["more"]["task"] == "copy"
    return batch["more"]["weight"] * optax.squared_error(y, batch["more"]["y"]).mean()


def linen_loss(variables, batch, key, train):
    y, changed = Linen().apply(variables, batch["x"], train, rngs=key, mutable="batch_stats")
    return error(y, batch), changed


def nnx_loss(model, batch):
    return error(model(batch["x"]), batch)


def adapted(kind, **options):
    model = Nnx(nnx.Rngs(0)) if kind == "nnx" else Linen().init(jax.random.key(0), X[0], False)
    return j4.add_lora(j4.quantize(model, j4.NF4), 4, compute_dtype="float32", **options)


def test_linen_trains_as_a_dense_loop_does():
    model = adapted("linen")
    trainer = j4.Trainer(model, optax.sgd(0.02), linen_loss, accumulate=2, remat=True)
    tuned = trainer.fit(BATCHES, held_out=BATCHES[:1])

    trainable, frozen = j4.partition(model)

    @jax.jit
    def gradient(trainable, frozen, x, key):
        batch = {"x": x, "more": {"y": x[:, :4], "task": "copy", "weight": 1.0}}
        return jax.grad(
            lambda t: linen_loss(j4.dequantize(j4.combine(t, frozen)), batch, key, True),
            has_aux=True,
        )(trainable)

    for index, x in enumerate(X):
        start = trainable if index % 2 == 0 else start
        found, changed = gradient(start, frozen, x, jax.random.fold_in(jax.random.key(0), index))
        trainable, frozen = optax.tree.add_scale(trainable, -0.01, found), frozen | changed
    wanted = j4.combine(trainable, frozen)
    chex.assert_trees_all_close(tuned, wanted, atol=1e-4)
    assert np.abs(tuned["batch_stats"]["BatchNorm_0"]["mean"]).max() > 0.5
    score = linen_loss(j4.dequantize(wanted), BATCHES[0], jax.random.key(1), False)[0]
    assert trainer.history[-1]["held_out_loss"] == pytest.approx(float(score), rel=1e-3)


def test_nnx_draws_fresh_dropout_and_updates_shared_statistics():
    model = adapted("nnx")
    trainer = j4.Trainer(model, optax.sgd(0.0), nnx_loss)
    tuned = trainer.fit(BATCHES[:1] * 3, held_out=BATCHES[1:2])

    dense = j4.dequantize(model)
    losses = [float(nnx_loss(dense, BATCHES[0])) for _ in range(3)]
    assert len(set(losses)) == 3
    assert [r["loss"] for r in trainer.history[1:]] == pytest.approx(losses, rel=1e-3)
    assert tuned.norm.mean is tuned.again.mean and not tuned.dropout.deterministic
    np.testing.assert_allclose(tuned.norm.mean[...], dense.norm.mean[...], atol=1e-4)
    assert not model.norm.mean[...].any()
    dense.eval()
    score = float(nnx_loss(dense, BATCHES[1]))
    assert trainer.history[-1]["held_out_loss"] == pytest.approx(score, rel=1e-3)


@pytest.mark.parametrize(("kind", "loss"), [("linen", linen_loss), ("nnx", nnx_loss)])
def test_a_resumed_run_ends_the_same(kind, loss, tmp_path):
    model = adapted(kind, dropout=0.2)
    trainer = j4.Trainer(model, optax.adam(1e-2), loss, accumulate=2, checkpoint_dir=tmp_path)
    whole = j4.Trainer(model, optax.adam(1e-2), loss, accumulate=2).fit(BATCHES)
    trainer.fit(BATCHES, steps=1)
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (trainer.fit(BATCHES), whole)))


def test_changed_variables_must_lie_as_in_the_model():
    def loss(variables, batch, key):
        mean, changed = linen_loss(variables, batch, key, True)
        return mean, changed["batch_stats"]

    with pytest.raises(ValueError, match="BatchNorm_0/mean"):
        j4.Trainer(adapted("linen"), optax.sgd(0.1), loss).fit(BATCHES)


def test_a_loss_can_read_the_factors():
    def loss(tree, _):
        return jnp.square(tree["kernel"].a).sum()

    tree = j4.add_lora({"kernel": jnp.ones((8, 8))}, 2)
    tuned = j4.Trainer(tree, optax.sgd(0.25), loss, fuse=False).fit([None])
    np.testing.assert_allclose(tuned["kernel"].a, tree["kernel"].a / 2)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))), None


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        x = stack()(nn.Embed(32, 128)(tokens), None)[0]
        return nn.Dense(32)(nn.LayerNorm()(x))


@pytest.mark.slow
def test_a_merge_by_function_keeps_what_rounding_erases():
    def loss(variables, tokens):
        logits = Encoder().apply(variables, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, (tokens + 1) % 32).mean()

    batches = list(RNG.integers(32, size=(9, 8, 16)))
    traced = {"fn": loss, "args": batches[0]}
    base = j4.quantize(jax.jit(Encoder().init)(jax.random.key(0), batches[0]), j4.NF4, **traced)
    tuned = j4.Trainer(j4.add_lora(base, **traced), optax.adam(1e-4), loss).fit(batches)

    reports = []
    j4.merge_lora(tuned, batches, fn=loss, method="nearest", report=reports.append)
    merged = j4.merge_lora(tuned, batches, fn=loss, report=reports.append)
    nearest, best = reports
    # Solving for the update itself, with no aim past it, keeps 0.6.
    assert nearest.gain_kept < 0.3 and best.gain_kept > 0.8 and "did not use" in best.scored_on
    dense = jax.jit(loss)(j4.dequantize(merged), batches[-1])
    assert best.merged_loss == pytest.approx(float(dense), rel=1e-3)
    chex.assert_trees_all_equal_shapes_and_dtypes(merged, base)


def test_an_nnx_model_is_merged_at_rest_and_keeps_its_mode():
    model = adapted("nnx")
    model.up.kernel.b[...] += 0.01 * RNG.normal(size=(4, 64))
    rows = list(np.float32(RNG.normal(size=(2, 64, 3)) @ RNG.normal(size=(3, 64))))
    reports = []
    merged = j4.merge_lora(model, rows[0], fn=Nnx.__call__, held_out=rows[1], report=reports.append)
    assert reports[0].gain_kept > 0.8 and reports[0].adapter_loss == 0
    for one in (model, merged):
        assert not one.dropout.deterministic and not one.norm.mean[...].any()
    assert merged.norm.mean is merged.again.mean


def test_a_merge_says_which_layers_no_batch_reached():
    tree = j4.add_lora(j4.quantize({name: {"kernel": X[0].T} for name in ("used", "idle")}))
    with pytest.warns(UserWarning, match="No batch multiplies by idle/kernel,"):
        j4.merge_lora(tree, X[0], fn=lambda tree, x: x @ tree["used"]["kernel"], report=None)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_rotated_smoothed_base_trains_and_merges_as_its_dense_twin(activations):
    def loss(tree, x):
        y = jnp.tanh(x @ tree["up"]["kernel"]) @ tree["down"]["kernel"]
        return optax.squared_error(y, x).mean()

    fmt = j4.Format(rotation=64, activations=activations)
    base = j4.quantize({n: {"kernel": RNG.normal(0, 0.1, (128, 128))} for n in ("up", "down")}, fmt)
    for layer in base.values():
        smoothing = jnp.float32(RNG.uniform(0.5, 2, 128))
        layer["kernel"] = dataclasses.replace(layer["kernel"], smoothing=smoothing)
    batches = list(np.float32(RNG.normal(0, 0.3, (8, 128, 8)) @ RNG.normal(size=(8, 128))))
    tuned, twin = (
        j4.Trainer(j4.add_lora(one), optax.sgd(0.02), loss).fit(batches)
        for one in (base, j4.dequantize(base))
    )
    for name in base:
        found, wanted = (one[name]["kernel"].update() for one in (tuned, twin))
        assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)

    reports = []
    merged = j4.merge_lora(tuned, batches, fn=loss, report=reports.append)
    assert reports[0].gain_kept > 0.85
    assert merged["up"]["kernel"].format == fmt
    np.testing.assert_array_equal(merged["up"]["kernel"].smoothing, base["up"]["kernel"].smoothing)


def test_a_merge_calls_a_loss_as_training_does():
    def loss(weight, batch, key, train=True):
        x, y = batch
        assert not train and key.shape == ()
        return optax.squared_error(x @ weight, y).mean()

    weight, reports = j4.add_lora(j4.quantize(X[0].T), 2), []
    j4.merge_lora(weight, [(X[0], X[1, :, :16])], fn=loss, method="dense", report=reports.append)
    wanted = np.square(X[0] @ weight.dequantize() - X[1, :, :16]).mean()
    assert reports[0].merged_loss == pytest.approx(wanted, rel=1e-4)


def test_a_loss_that_cannot_train_is_named_at_the_first_step():
    tree, sgd = j4.add_lora({"kernel": jnp.ones((8, 8))}, 2), optax.sgd(0.1)
    with pytest.raises(ValueError, match="metric such as accuracy"):
        j4.Trainer(tree, sgd, lambda _, x: (x.mean(), (x > 0).mean())).fit(X[:1])
    with pytest.warns(UserWarning, match="closes over"):
        j4.Trainer(tree, sgd, lambda _, x: x.mean()).fit(X[:1])


def test_a_dense_merge_says_that_inputs_are_no_longer_rounded():
    weight = j4.add_lora(j4.with_activations(j4.quantize(X[0].T), "int8"), 2)
    with pytest.warns(UserWarning, match="do not round their activations"):
        j4.merge_lora(weight, method="dense")
