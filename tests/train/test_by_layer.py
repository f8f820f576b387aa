import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxint4.train.by_layer import jit_by_layer

OPTIMIZERS = {
    "clipped": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 5))
    ),
    "by layer": optax.partition(
        {"fast": optax.sgd(0.1), "slow": optax.sgd(0.1000001), "lamb": optax.lamb(0.1)},
        [{"a": label, "b": label} for label in ("fast", "slow", "lamb")],
    ),
    "branching": optax.apply_if_finite(optax.sgd(0.1, momentum=0.9), 2),
    "mixing": optax.flatten(optax.sgd(0.1, momentum=0.9)),
    "keeping its inputs": optax.GradientTransformation(
        lambda params: jax.tree.map(jnp.copy, (params, params)),
        lambda updates, state, params: (optax.tree.sub(updates, state[0]), (params, params)),
    ),
}


def layers(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{n: jnp.float32(rng.normal(size=(4, 4))) for n in "ab"} for _ in range(count)]


def stepper(optimizer):
    def step(gradient, params, state):
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_steps_as_under_jit(name):
    def run(step):
        now = layers(3), OPTIMIZERS[name].init(layers(3))
        for seed in range(1, 4):
            now = step(layers(3, seed), *now)
        return now

    step = stepper(OPTIMIZERS[name])
    chex.assert_trees_all_close(run(jit_by_layer(step, donate=True)), run(jax.jit(step)), atol=1e-6)


def test_more_layers_compile_nothing_more(caplog):
    def compilations(count):
        operands = layers(count), layers(count), OPTIMIZERS["clipped"].init(layers(count))
        caplog.clear()
        with jax.log_compiles():
            jit_by_layer(stepper(OPTIMIZERS["clipped"]))(*operands)
        return caplog.text.count("Compiling")

    assert 1 < compilations(12) == compilations(2) < 6
