"""What each piece of a format must do. A new piece goes into one of these lists."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.core.formats import grids, packing, scales
from jaxint4.core.formats.elements import ELEMENTS

GRIDS = [*map(j4.Format, ELEMENTS), j4.Format(symmetric=True), j4.Format("int8", symmetric=True)]
CODECS = [j4.INT4, j4.NF4, j4.Format(double_quant="fp8"), j4.Format("int8", double_quant="fp8")]


@pytest.mark.parametrize("name", ELEMENTS)
def test_an_element_grid_encodes_to_the_nearest_of_its_values(name):
    elements = ELEMENTS[name]
    values = np.asarray(elements.decode(jnp.arange(2**elements.bits, dtype=jnp.uint8), None))
    wanted = np.float32([*values, *np.linspace(1.2 * values.min(), 1.2 * values.max(), 101)])
    found = elements.decode(elements.encode(jnp.asarray(wanted), None), None)
    nearest = abs(wanted[:, None] - values).min(1)
    np.testing.assert_allclose(abs(found - wanted), nearest, atol=1e-6)


@pytest.mark.parametrize("fmt", GRIDS, ids=str)
def test_an_offset_gives_a_grid_that_covers_the_range_and_holds_zero(fmt):
    low, high = jnp.array([-1.0, -0.2, 0.0]), jnp.array([0.3, 2.0, 1.0])
    scale = fmt.offset.covering_scales(low, high)
    zeros = fmt.offset.zero_points(low, scale)
    assert (zeros is None) == (fmt.offset.bits == 0)
    values = grids.decode(jnp.arange(2**fmt.bits, dtype=jnp.uint8)[:, None], scale, zeros, fmt)
    slack = 1e-6 if zeros is None else scale / 2 + 1e-6  # a zero point is rounded
    assert (values.min(0) <= low + slack).all() and (values.max(0) >= high - slack).all()
    assert (values == 0).any(0).all()


@pytest.mark.parametrize("fmt", CODECS, ids=str)
def test_a_scale_codec_reads_what_it_stored_in_the_bits_that_it_states(fmt):
    codec = fmt.scale_codec
    wanted = np.random.default_rng(0).uniform(0.01, 1, (2, 8, 64)).astype(np.float32)
    stored, meta = codec.store(jnp.asarray(wanted))
    found = codec.read(stored, meta)
    np.testing.assert_allclose(np.float32(found), wanted, rtol=0.13)
    meta_bits = 0 if meta is None else 8 * meta.nbytes / wanted.size
    assert stored.dtype.name in codec.dtypes and meta_bits == codec.meta_bits
    assert 8 * stored.itemsize + meta_bits == codec.bits(16)
    np.testing.assert_array_equal(codec.encode(found, scales.meta_per_group(meta, 8)), stored)
    assert (codec.read(*codec.store(jnp.zeros((1, 1, 64)))) > 0).all()


@pytest.mark.parametrize("fmt", [j4.NF4, j4.Format("int8", 32)], ids=str)
def test_packed_arrays_have_the_stated_shapes_and_no_others(fmt):
    weight = j4.quantize(jnp.ones((100, 70)), fmt).with_layout("panels")
    weight.check_shapes("w", stack=())
    for part, spec in packing.packed_types(100, 70, fmt).items():
        wrong = getattr(weight, part)[:1] if spec else jnp.zeros(1)
        with pytest.raises(ValueError, match=f"the {part} of w do not suit"):
            dataclasses.replace(weight, **{part: wrong}).check_shapes("w", stack=())
