"""A model just wide enough that four devices each get whole pieces of it."""

import jax
import numpy as np

import jaxint4 as j4

FORMAT = j4.Format("int4", 32, double_quant="int8")
TOKENS = np.random.default_rng(0).integers(3, 259, (4, 8))


def wide_checkpoint(make_checkpoint, heads=8):
    """The key heads are half as many."""
    rng, wider = np.random.default_rng(0), {64: 512, 32: 256, 96: 512, 259: 260}

    def widen(tensors):
        for name, old in list(tensors.items()):
            shape = [wider[n] for n in old.shape]
            tensors[name] = rng.normal(old.ndim == 1, 0.05, shape).astype(old.dtype)
            if "layers.1." in name:
                del tensors[name]

    sizes = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 260}
    counts = {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
    return make_checkpoint(widen, num_hidden_layers=1, **sizes, **counts)


def assert_close(found, wanted, tolerance=1e-4):
    for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, atol=tolerance * abs(b).max())


def assert_same(found, wanted):
    for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
