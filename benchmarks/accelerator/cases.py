"""The products that are tuned and timed."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxint4 as j4
from benchmarks.accelerator import timing
from jaxint4.ops.matmul.product import Product

FORMATS = {"sym128": j4.Format(group_size=128, symmetric=True), "default": j4.INT4, "nf4": j4.NF4}
# Llama-3's q, k and v as one product, and its gate and up as one. 70B's o is the square one.
SHAPES = {
    "square": (8192, 8192),
    "8B qkv": (4096, 6144),
    "8B o": (4096, 4096),
    "8B gate+up": (4096, 28672),
    "8B down": (14336, 4096),
    "70B qkv": (8192, 10240),
    "70B gate+up": (8192, 57344),
    "70B down": (28672, 8192),
}
ROWS = [
    (1, False),
    (16, False),
    (32, False),
    (64, False),
    (128, False),
    (2048, False),
    (2048, True),
]


class Case(NamedTuple):
    shape: str
    format: str
    rows: int
    transposed: bool

    @property
    def product(self) -> Product:
        return Product(self.transposed, np.dtype(jnp.bfloat16))

    def x(self) -> jax.Array:
        return _normal((self.rows, SHAPES[self.shape][self.transposed]))

    def weights(self, dense: bool = False) -> list[Any]:
        return cold_weights(self.shape, None if dense else self.format)

    def abstract_weight(self) -> Any:
        return jax.eval_shape(lambda: _weight(self.shape, self.format))

    def for_peers(self) -> dict[str, Any]:
        fmt, (k, n) = FORMATS[self.format], SHAPES[self.shape]
        settings = {"grid": fmt.grid, "group": fmt.group_size, "zeros": fmt.has_zero_points}
        return {**self._asdict(), **settings, "k": k, "n": n}


def all_cases(formats: list[str], shapes: list[str]) -> list[Case]:
    return [Case(shape, fmt, *rows) for shape in shapes for fmt in formats for rows in ROWS]


@functools.partial(jax.jit, static_argnums=0)
def _normal(shape: tuple[int, int]) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def _weight(shape: str, fmt: str | None) -> Any:
    dense = _normal(SHAPES[shape]) / 64
    return j4.quantize(dense, FORMATS[fmt]) if fmt else dense


@functools.cache
def cold_weights(shape: str, fmt: str | None) -> list[Any]:
    return timing.cold_copies(_weight(shape, fmt))
