"""Training and merging unmodified Flax and plain JAX models."""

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
def test_a_resumed_run_ends_the_same_r28(kind, loss, tmp_path):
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
