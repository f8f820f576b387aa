"""Trains adapters with a loop of one's own, on a 4-bit network written in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxint4 as j4


def network(params: Any, x: jax.Array) -> jax.Array:
    return j4.matmul(jax.nn.gelu(j4.matmul(x, params["up"]["kernel"])), params["down"]["kernel"])


keys = jax.random.split(jax.random.key(0), 4)
draw = jax.nn.initializers.lecun_normal()
params = {"up": {"kernel": draw(keys[0], (64, 256))}, "down": {"kernel": draw(keys[1], (256, 4))}}
x = jax.random.normal(keys[2], (512, 64))
y = jnp.tanh(x[:, :4])

model = j4.add_lora(j4.quantize(params, j4.NF4), rank=8, dropout=0.05, key=keys[3])
trainable, frozen = j4.partition(model)  # the factors, in float32, and everything else
optimizer = optax.adam(3e-3)
state = optimizer.init(trainable)


@jax.jit
def step(trainable: Any, frozen: Any, state: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
    def loss(trainable: Any) -> jax.Array:
        model = j4.with_dropout(j4.combine(trainable, frozen), key)
        return optax.squared_error(network(model, x), y).mean()

    value, gradient = jax.value_and_grad(loss)(trainable)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(trainable, updates), state, value


for count in range(301):
    trainable, state, value = step(trainable, frozen, state, jax.random.key(count))
    if count % 100 == 0:
        print(f"step {count:3}: loss {value:.4f}")

# A plain tree is merged by way of each adapted layer's inputs.
tuned = j4.combine(trainable, frozen)
inputs = {"up/kernel": x, "down/kernel": jax.nn.gelu(j4.matmul(x, tuned["up"]["kernel"]))}
for name, one in {"tuned": tuned, "merged": j4.merge_lora(tuned, data=inputs)}.items():
    print(f"{name}: loss {optax.squared_error(network(one, x), y).mean():.4f}")
