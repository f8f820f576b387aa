"""The native layout on users' own trees and models, and on weights that version 1 cannot hold."""

import collections
import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, traverse_util

import jaxint4 as j4
from jaxint4.checkpoints import bases
from jaxint4.checkpoints.native import structure
from jaxint4.core.trees.leaves import map_weights

RNG = np.random.default_rng(0)


def assert_same(found, wanted):
    def same(a, b):
        if jnp.issubdtype(getattr(a, "dtype", int), jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
        np.testing.assert_array_equal(a, b, strict=True)

    jax.tree.map(same, found, wanted)


def version_of(folder):
    return json.loads((folder / "jaxint4.json").read_text())["version"]


@pytest.fixture(scope="module")
def weight():
    return j4.quantize(RNG.normal(size=(16, 2, 8)).astype("f"), axes=0)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.project = nnx.LinearGeneral(16, (2, 8), rngs=rngs)
        self.tied = self.again = nnx.Linear(16, 16, rngs=rngs)
        stack = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))
        self.stack = stack(jax.random.split(rngs(), 2))
        self.rest = nnx.List([nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])


def test_an_nnx_model_comes_back_from_its_abstract_float_form(tmp_path):
    model = j4.quantize(Net(nnx.Rngs(0)), axes={"stack": -2, "*": 0})
    model = j4.add_lora(model, 2, skip=["tied", "again"])
    abstract = nnx.eval_shape(lambda: Net(nnx.Rngs(1)))
    j4.save(model, tmp_path)
    loaded = j4.load(tmp_path, like=abstract)
    assert type(loaded) is Net
    assert loaded.again.kernel is loaded.tied.kernel
    assert_same(loaded, model)
    assert len(jax.tree.leaves(nnx.state(loaded, nnx.LoRAParam))) == 4

    j4.save(halves := j4.partition(model), tmp_path, overwrite=True)
    assert_same(j4.combine(*j4.load(tmp_path, like=halves)), model)

    j4.save(nnx.state(model), tmp_path, overwrite=True)
    assert_same(j4.load(tmp_path, like=model), model)
    with pytest.raises(ValueError, match="lacks an adapter's scale"):
        j4.load(tmp_path, like=abstract)


def test_linen_boxes_come_back_through_like(tmp_path):
    init = linen.with_partitioning(linen.initializers.normal(), ("in", None, None))
    layer = linen.DenseGeneral((2, 8), kernel_init=init)
    make = functools.partial(layer.init, jax.random.key(0), jnp.ones(16))
    variables = j4.add_lora(j4.quantize(make(), axes=0), 2)
    j4.save(variables, tmp_path)
    assert_same(j4.load(tmp_path, like=jax.eval_shape(make)), variables)


def test_the_halves_of_a_partition_and_odd_arrays_come_back(weight, tmp_path):
    adapted = j4.add_lora({"kernel": weight}, 2)
    types = "bool", "int4", "float8_e4m3fn", "complex64", "uint8", ">i4"
    arrays = [np.ones((2, 3)).astype(jnp.dtype(name)).T for name in types]
    tree = j4.partition(adapted), jax.tree.map(lambda _: True, adapted), arrays, np.float64(0.1)
    j4.save(tree, tmp_path)
    arrays[-1] = arrays[-1].astype("i4")
    assert_same(j4.load(tmp_path), tree)
    assert version_of(tmp_path) == 1


def test_a_tree_that_jax_would_narrow_keeps_its_64_bits(tmp_path):
    with jax.enable_x64():
        j4.save([jnp.array([2**40 + 1])], tmp_path)
    assert j4.load(tmp_path)[0].tolist() == [2**40 + 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda w: dataclasses.replace(w, format=j4.Format(activations="int8")),
        lambda w: dataclasses.replace(w, format=j4.Format(rotation=8)),
        lambda w: dataclasses.replace(w, smoothing=jnp.arange(1.0, 17)),
        lambda w: j4.with_dropout(j4.add_lora({"kernel": w}, 2, dropout=0.5), jax.random.key(1)),
        lambda w: traverse_util.flatten_dict({"a": {"kernel": w}}),
    ],
    ids=["activations", "rotation", "smoothing", "dropout key", "tuple keys"],
)
def test_what_an_older_release_would_ignore_is_version_2(weight, change, tmp_path):
    j4.save(tree := change(weight), tmp_path)
    assert version_of(tmp_path) == 2
    assert_same(j4.load(tmp_path), tree)


def test_every_field_of_a_weight_is_stored():
    """A new field needs a place in the manifest, and in `structure.ADDED`."""
    known = """
        words scales zeros meta_scales order smoothing format weight_shape in_axes dtype layout
        split base a b scale dropout compute_dtype key
        grid group_size symmetric double_quant table activations rotation
    """
    kinds = j4.QuantizedArray, j4.LoraArray, j4.Format
    assert {field.name for kind in kinds for field in dataclasses.fields(kind)} == {*known.split()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": j4.Format(rotation=32)}, "rotates"),
        ({"format": j4.Format(activations="int8")}, "rounds its activations"),
        ({"smoothing": np.full(64, 2, np.float32)}, "smooths"),
    ],
)
def test_other_layouts_refuse_them_by_layer(int4_model, changes, message, tmp_path):
    def change(path, weight):
        return dataclasses.replace(weight, **changes) if "1/up_proj" in path else weight

    model = map_weights(change, int4_model)
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.up_proj {message}.*: native, dense"):
        j4.save(model, tmp_path, "compressed-tensors")
    is_the_same_base = bases.fingerprint(model) == bases.fingerprint(int4_model)
    assert is_the_same_base == ("activations" in message)


def test_what_cannot_come_back_is_refused_before_it_is_written(weight, tmp_path):
    deep = [jnp.ones(1)]
    for _ in range(structure.MOST_DEPTH):
        deep = {"a": deep}
    for tree, message in [
        ({"a": [jnp.ones(1), len]}, "a/1 is builtin_function"),
        ({"a": np.array(["x"])}, "a is an array of <U1"),
        ({b"a": jnp.ones(1)}, "keys are"),
        (deep, "nested more than 100 deep"),
        ({"w": dataclasses.replace(weight, zeros=None)}, "the zeros of w do not suit"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            j4.save(tree, tmp_path / "out")
    assert not any(tmp_path.iterdir())
    j4.save(deep["a"], tmp_path)
    assert_same(j4.load(tmp_path), deep["a"])


def test_like_does_not_guess_between_equal_paths(tmp_path):
    j4.save(tree := collections.OrderedDict({"a/b": np.ones(1), "a": {"b": np.zeros(1)}}), tmp_path)
    with pytest.raises(ValueError, match="Two leaves have the path a/b"):
        j4.load(tmp_path, like=tree)
