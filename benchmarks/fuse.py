"""Times `fuse` beside `matmul` called by hand, and beside Qwix where that is installed.

    uv run --with qwix python -m benchmarks.fuse

The model is four blocks of Flax's attention and a gated MLP, in INT4 with groups of 64.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxint4 as j4
from benchmarks.cpu_matmul import Turn, race
from jaxint4.core.arrays.quantized import is_quantized, to_matrix

DEPTH, HEAD = 4, 64


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        for i in range(DEPTH):
            x += nn.MultiHeadAttention(width // HEAD, use_bias=False, name=f"attention{i}")(x)
            gate, up = (nn.Dense(3 * width, False, name=f"{n}{i}")(x) for n in ("gate", "up"))
            x += nn.Dense(width, False, name=f"down{i}")(nn.silu(gate) * up)
        return x


def by_hand(variables: Any, x: jax.Array) -> jax.Array:
    p = variables["params"]
    for i in range(DEPTH):
        own = p[f"attention{i}"]
        heads = (
            j4.matmul(x, own[name]["kernel"]).reshape(len(x), -1, HEAD)
            for name in ("query", "key", "value")
        )
        x += j4.matmul(nn.dot_product_attention(*heads).reshape(x.shape), own["out"]["kernel"])
        gate, up = (j4.matmul(x, p[f"{name}{i}"]["kernel"]) for name in ("gate", "up"))
        x += j4.matmul(nn.silu(gate) * up, p[f"down{i}"]["kernel"])
    return x


def with_qwix(floats: Any, x: jax.Array) -> tuple[Callable[..., Any], Any]:
    import qwix

    rule = qwix.QuantizationRule(weight_qtype=jnp.int4, tile_size=64)
    model = qwix.quantize_model(Model(), qwix.PtqProvider([rule]))
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    params = jax.jit(lambda params: qwix.quantize_params(params, shapes))(floats["params"])
    return jax.jit(model.apply), {"params": params}


def turn_of(apply: Callable[..., Any], tree: Any, x: jax.Array) -> Turn:
    def turn() -> float:
        start = time.perf_counter()
        apply(tree, x).block_until_ready()
        return time.perf_counter() - start

    return turn


def compare(width: int, rows: list[int], turns: int) -> None:
    rng, one = np.random.default_rng(0), jnp.ones((1, width))
    shapes = jax.eval_shape(Model().init, jax.random.key(0), one)
    floats = jax.tree.map(lambda s: rng.standard_normal(s.shape, np.float32) / width, shapes)
    traced = j4.quantize(floats, fn=Model().apply, args=(one,))
    matrices = jax.tree.map(
        lambda w, dense: j4.quantize(to_matrix(dense, w.in_axes)),
        traced,
        floats,
        is_leaf=is_quantized,
    )
    for count in rows:
        x = jnp.asarray(rng.standard_normal((count, width), np.float32))
        contenders = {
            "by hand": (jax.jit(by_hand), matrices),
            "jit(fuse)": (jax.jit(j4.fuse(Model().apply, strict=True)), traced),
            "fuse": (j4.fuse(Model().apply, strict=True), traced),
        }
        if count == 1 and importlib.util.find_spec("qwix"):
            contenders["Qwix"] = with_qwix(floats, x)
        runs = {name: turn_of(*pair, x) for name, pair in contenders.items()}
        first = {name: turn() for name, turn in runs.items()}
        found, wanted = (contenders[n][0](contenders[n][1], x) for n in ("fuse", "by hand"))
        np.testing.assert_allclose(found, wanted, atol=1e-3)
        best = race(runs, turns)
        cells = [f"{1e3 * best['by hand']:.2f}"]
        cells += [f"{best[name] / best['by hand']:.3f}" for name in ("jit(fuse)", "fuse")]
        cells += [f"{best['Qwix'] / best['fuse']:.1f}" if "Qwix" in best else ""]
        cells += [f"{first['by hand']:.2f} / {first['fuse']:.2f}"]
        print(f"| {width} | {count} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 768, 2048])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--turns", type=int, default=10)
    options = parser.parse_args()
    print(
        "| width | rows | by hand, ms | jit(fuse) / by hand | fuse / by hand | Qwix / fuse "
        "| first call, s: by hand / fuse |"
    )
    for width in options.widths:
        compare(width, options.rows, options.turns)


if __name__ == "__main__":
    main()
