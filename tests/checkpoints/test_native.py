import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxint4 as j4

VERSION_1 = Path(__file__).parent / "version1"


def assert_same(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, wanted)


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "old")


def test_a_model_comes_back_whole(float_folder, tmp_path):
    head = j4.Format("int8", symmetric=True)
    model = j4.load(float_folder, "bfloat16", j4.NF4, skip="layers/1/v_proj", head_format=head)
    j4.save(model, tmp_path)
    assert_same(j4.load(tmp_path), model)
    assert j4.load_tokenizer(tmp_path).encode("a") == [1, 100]
    files = filter(Path.is_file, tmp_path.rglob("*"))
    assert not any(bytes(tmp_path) in file.read_bytes() for file in files)
    manifest = json.loads((tmp_path / "jaxint4.json").read_text())
    assert (manifest["version"], manifest["library_version"]) == (1, j4.__version__)
    with pytest.raises(ValueError, match="quantized already"):
        j4.load(tmp_path, format=j4.INT4)


def test_a_tree_comes_back_whole_in_this_devices_layout(tmp_path):
    weight = j4.quantize(np.random.default_rng(0).normal(size=(2, 200, 37)).astype("f"))
    rest = {3: [None, 1.5, "a", (jnp.ones(2, jnp.bfloat16), jnp.zeros((0, 3)))], 4: {}}
    wide = np.array([2**40 + 1])
    tree = {"w": weight.with_layout("tiles"), "rest": rest, "key": jax.random.key(7), "wide": wide}
    j4.save(tree, tmp_path)
    loaded = j4.load(tmp_path)
    assert loaded.pop("key") == jax.random.key(7)
    assert_same(loaded, {"w": weight, "rest": rest, "wide": wide})


def test_nnx_state_updates_a_fresh_layer(tmp_path):
    layer, fresh = (j4.Int4Dense(64, 8, format=j4.NF4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    j4.save(nnx.state(layer), tmp_path)
    x = jnp.ones((1, 64))
    assert_same(j4.load(tmp_path, like=fresh)(x), layer(x))
    nnx.update(fresh, j4.load(tmp_path))
    assert_same(fresh(x), layer(x))
    with pytest.raises(ValueError, match="disagree about bias, kernel"):
        j4.load(tmp_path, like=j4.Int4Dense(64, 9, rngs=nnx.Rngs(0)))


def test_other_containers_come_back_through_like(tmp_path):
    params = linen.FrozenDict(dense={"kernel": jnp.ones((4, 2))})
    tree = params, optax.adam(0.1).init(params)
    j4.save(tree, tmp_path)
    assert_same(j4.load(tmp_path)[0], params.unfreeze())
    assert_same(j4.load(tmp_path, like=tree), tree)


def test_a_newer_version_is_refused(old):
    (old / "jaxint4.json").write_text('{"version": 4, "library_version": "9.0"}')
    with pytest.raises(ValueError, match=r"version 4, from jaxint4 9\.0.*Upgrade"):
        j4.load(old)


@pytest.mark.parametrize("damage", ["truncate", "delete", "flip"])
@pytest.mark.parametrize("pattern", ["jaxint4.json", "**/ocdbt.process_0/d/*"])
def test_damage_is_refused(tmp_path, pattern, damage):
    j4.save({"w": jnp.arange(100_000.0)}, tmp_path)
    path = max(tmp_path.glob(pattern), key=lambda path: path.stat().st_size)
    data = np.fromfile(path, np.uint8)
    path.unlink()
    if damage == "flip":
        data[len(data) // 2] ^= 0x80
    if damage != "delete":
        data[: len(data) // 2 if damage == "truncate" else None].tofile(path)
    with pytest.raises((ValueError, OSError), match=r"truncated|has no"):
        j4.load(tmp_path)


def test_a_model_with_nan_is_not_saved(int4_model, tmp_path):
    with pytest.raises(ValueError, match="norm holds NaN"):
        j4.save(dataclasses.replace(int4_model, norm=int4_model.norm * np.nan), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_edited_manifest_is_refused(tmp_path):
    j4.save({"w": jnp.ones(2), "step": 7}, tmp_path)
    path = tmp_path / "jaxint4.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig")
    assert j4.load(tmp_path)["step"] == 7
    path.write_text(path.read_text().replace(" 7\n", " 8\n"))
    with pytest.raises(ValueError, match="does not match its checksum"):
        j4.load(tmp_path)


def test_an_order_that_repeats_an_input_is_refused(int4_model, tmp_path):
    j4.save(
        dataclasses.replace(int4_model.layers[0].q_proj.kernel, order=jnp.ones(64, int)), tmp_path
    )
    with pytest.raises(ValueError, match="does not list each input once"):
        j4.load(tmp_path)
