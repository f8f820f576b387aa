import jax.numpy as jnp

import jaxint4 as j4


def test_counts_a_model(int4_model):
    result = j4.summary(int4_model, context=300, batch=3)
    layer = next(layer for layer in result.layers if layer.name == "layers/0/q_proj/kernel")
    assert (layer.bits, layer.nbytes) == (4 + 20 / 64, 64 * 32 + 64 * 2 + 64 * 2)
    assert (
        layer.kernel
        == j4.explain(jnp.ones((1, 64)), int4_model.layers[0].q_proj.kernel).implementation
    )
    assert result.parameters == 259 * 64 + 64 + 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96 + 2)
    assert result.cache_bytes == 2 * 2 * 3 * 512 * 32 * 4


def test_prints_any_tree_as_text():
    tree = {"\x1b[red]": {"kernel": j4.quantize(jnp.ones((64, 64)))}, "step": 3}
    assert str(j4.summary(tree)).splitlines()[2].startswith("\\x1b[red]/kernel  64x64  int4 asym")
