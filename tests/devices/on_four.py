"""Tests for four devices. `test_devices` runs them in a process that simulates those."""

import dataclasses
import re
import types
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxint4 as j4
from jaxint4.calibration.networks.base import Plan
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.calibration.recipes import Recipe
from jaxint4.calibration.sweep import sweep
from jaxint4.checkpoints.files import checksums
from jaxint4.core.arrays.quantized import Split
from jaxint4.generation.prefill import prefill
from jaxint4.ops.attention import dispatch as attention
from jaxint4.ops.attention import gpu as gpu_attention
from jaxint4.train.loss import next_token_loss
from tests.devices.models import FORMAT, TOKENS, assert_close, assert_same, wide_checkpoint
from tests.models.family_cases import write

pytestmark = pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def both_ways(x, weight, pull, **options):
    y, back = jax.vjp(lambda x: j4.matmul(x, weight, **options), x)
    return y, *back(pull)


def check_product(weight, rows=8, **options):
    """Returns the compiled program."""
    dense = np.asarray(j4.dequantize(weight))
    x, pull = normal(rows, dense.shape[0]), normal(rows, dense.shape[1])
    run = jax.jit(lambda *args: both_ways(*args, **options)).lower(x, weight, pull).compile()
    assert_close(run(x, weight, pull), (x @ dense, pull @ dense.T))
    return run.as_text()


def exchanged(program, collective):
    return re.findall(rf"= \(?(\w+)\[([\d,]+)\]\S* {collective}\(", program)


def share_on_a_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(a.addressable_shards[0].data.nbytes for a in leaves) / sum(a.nbytes for a in leaves)


@pytest.fixture(scope="module")
def folder(make_checkpoint):
    return wide_checkpoint(make_checkpoint)


@pytest.fixture(scope="module")
def single(folder):
    return j4.load(folder, format=FORMAT)


@pytest.mark.parametrize(
    ("sizes", "by_inputs", "layout", "split"),
    [
        ((1, 4), (), "panels", Split((), ("model",))),
        ((1, 4), "*", "lanes", Split(("model",), ())),
        ((2, 2), "*", "tiles", Split(("model",), ("data",))),
        ((2, 2), (), "lanes", Split((), ("model", "data"))),
    ],
)
def test_a_product_and_its_gradient_move_only_packed_weights(sizes, by_inputs, layout, split):
    whole = j4.quantize(normal(512, 512), FORMAT).with_layout(layout)
    weight = j4.shard(whole, j4.make_mesh(*sizes), by_inputs=by_inputs)
    assert (weight.split, share_on_a_device(weight)) == (split, 0.25)
    program = check_product(weight)
    assert len(exchanged(program, "all-reduce")) == 1
    gathered = exchanged(program, "all-gather")
    assert len(gathered) == (8 if sizes[0] > 1 else 0)  # four leaves, again for the way back
    assert all(kind[0] == "u" or shape.count(",") == 1 for kind, shape in gathered)


def test_a_split_never_cuts_a_group():
    whole = j4.quantize(normal(384, 128), j4.Format(group_size=128, symmetric=True))
    weight = j4.shard(whole, j4.make_mesh(model=2), by_inputs="*")
    assert weight.split == Split((), ("model",))
    check_product(weight, rows=3)
    with pytest.warns(j4.SlowPathWarning, match="multiple of 64 outputs or of 128 inputs"):
        copied = j4.shard(whole, j4.make_mesh(model=4))
    check_product(copied, implementation="xla")


def test_shuffled_inputs_stacks_and_stale_splits_keep_their_values():
    mesh, whole = j4.make_mesh(2, 2), j4.quantize(normal(256, 128), FORMAT)
    shuffled = dataclasses.replace(whole, order=np.random.default_rng(0).permutation(256))
    weight = j4.shard(shuffled, mesh, by_inputs="*")
    assert_same(j4.dequantize(weight), j4.dequantize(shuffled))
    check_product(weight)
    check_product(j4.shard(whole, mesh, by_inputs="*").with_layout("tiles"))
    check_product(jax.device_put(j4.shard(whole, mesh), jax.devices()[0]))
    stack, x = j4.quantize(normal(2, 128, 256), FORMAT), normal(2, 4, 128)
    assert_close(j4.matmul(x, j4.shard(stack, mesh)), x @ np.asarray(j4.dequantize(stack)))


@pytest.fixture(scope="module")
def adapted_loss():
    @jax.jit
    def loss_and_gradients(trainable, frozen):
        return jax.value_and_grad(
            lambda t: next_token_loss(j4.combine(t, frozen), TOKENS, remat=True)[0]
        )(jax.tree.map(lambda factor: factor + 0.01, trainable))

    return lambda m: loss_and_gradients(*j4.partition(j4.add_lora(m, 4, compute_dtype="float32")))


def test_a_model_on_a_mesh_matches_one_device(folder, single, adapted_loss):
    model = j4.load(folder, format=FORMAT, mesh=j4.make_mesh(2, 2))
    assert_same(model, single)
    assert share_on_a_device([block.down_proj for block in model.layers]) == 0.25
    assert share_on_a_device(model) < 0.26
    assert_close(model(TOKENS), single(TOKENS))
    assert_close(adapted_loss(model), adapted_loss(single), 1e-3)


@pytest.mark.parametrize(("sizes", "heads"), [((2, 2), 8), ((1, 4), 4)], ids=["even", "uneven"])
def test_generation_matches_one_device(make_checkpoint, tokenizer, sizes, heads):
    single = j4.load(wide_checkpoint(make_checkpoint, heads), format=FORMAT, head_format=FORMAT)
    # JAX's own default is explicit axes.
    model = j4.shard(single, jax.make_mesh(sizes, ("data", "model")))
    assert share_on_a_device(model.empty_cache(2, 128)) == (0.25 if heads == 8 else 1)
    answers = [j4.generate(m, tokenizer, ["Hi", "Once upon"], 6, 0.7) for m in (model, single)]
    assert answers[0] == answers[1]


def test_a_decoding_step_sums_twice_a_block_and_gathers_nothing(single):
    model, positions = j4.shard(single, j4.make_mesh(model=4)), np.zeros((1, 1), np.int32)
    step = jax.jit(lambda model, cache: model.step(positions, positions, cache))
    program = step.lower(model, model.empty_cache(1, 128)).compile().as_text()
    assert exchanged(program, "all-reduce").count(("f32", "1,512")) == 2
    assert exchanged(program, "all-gather") == []


def test_the_gpu_kernels_get_each_devices_own_share(folder, monkeypatch):
    mesh, positions = j4.make_mesh(2, 2), np.zeros((2, 1), np.int32)
    model = j4.load(folder, "bfloat16", j4.Format(group_size=32), mesh)
    heads, attend = [], gpu_attention.attend_cached
    monkeypatch.setattr(attention, "default_platform", lambda: "gpu")
    monkeypatch.setattr(
        gpu_attention, "attend_cached", lambda *a, **k: heads.append(a[0].shape) or attend(*a, **k)
    )
    step = jax.jit(lambda model, cache: model.step(positions, positions, cache))
    text = (
        step.trace(model, model.empty_cache(2, 512)).lower(lowering_platforms=("cuda",)).as_text()
    )
    assert heads == [(1, 1, 4, 64)]
    assert text.count("custom_call @mosaic_gpu") >= 4  # attention, and each shape of product


def test_a_merge_keeps_the_pieces_where_they_were(single):
    adapted = j4.add_lora(single, 4, layers="down_proj")
    trainable, frozen = j4.partition(adapted)
    adapted = j4.combine(jax.tree.map(lambda factor: factor + 0.01, trainable), frozen)
    model, tokens = j4.shard(adapted, j4.make_mesh(2, 2)), np.tile(TOKENS, (1, 4))
    grids = {"layers/0/down_proj/kernel": model.layers[0].down_proj.kernel.base}
    swept = sweep(Decoder(model), tokens, Plan(grids, Recipe()), lambda *_: None)
    assert share_on_a_device(swept.network.tree.layers[0].down_proj) == 0.25
    assert swept.records.popitem()[1][0] < 0.8  # of plain rounding's
    nearest = [j4.merge_lora(m.layers[0], method="nearest") for m in (model, adapted)]
    assert share_on_a_device(nearest[0].down_proj) == 0.25
    assert_same(*nearest)


def test_a_checkpoint_moves_between_meshes(single, tmp_path):
    adapted = j4.add_lora(single, 4, layers="o_proj")
    j4.save(j4.shard(adapted, j4.make_mesh(2, 2)), tmp_path)
    other = j4.load(tmp_path, mesh=j4.make_mesh(model=-1))
    assert other.layers[0].o_proj.kernel.base.split == Split(("model",), ())
    assert share_on_a_device(other) < 0.26
    assert_same(other, adapted)
    assert_same(j4.load(tmp_path), adapted)


def test_a_float_model_is_quantized_where_it_lies(folder, single):
    model = j4.quantize(j4.load(folder, mesh=j4.make_mesh(2, 2)), FORMAT)
    assert model.layers[0].o_proj.kernel.split == Split(("model",), ("data",))
    assert_same(model, single)


def test_a_bad_weight_in_one_piece_is_named():
    weight = normal(256, 256)
    weight[200, 200] = np.nan
    with pytest.raises(ValueError, match="up/kernel holds NaN"):
        j4.quantize(j4.shard({"up": {"kernel": weight}}, j4.make_mesh(2, 2)), FORMAT)


@pytest.mark.parametrize("spec", [P(), P("data"), P(None, "model"), P("model", None, "data")])
def test_pieces_give_the_checksum_of_the_whole(spec):
    whole = normal(4, 6, 10).astype(jnp.bfloat16)
    shards = jax.device_put(whole, NamedSharding(j4.make_mesh(2, 2), spec)).addressable_shards
    total = 0
    for process, shard in enumerate(shards):  # as if each device were a process
        seen = types.SimpleNamespace(
            shape=whole.shape, dtype=whole.dtype, addressable_shards=[shard]
        )
        total ^= checksums.share_of(seen, process)
    assert total == zlib.crc32(whole.tobytes())


def test_a_wrong_mesh_is_refused_before_anything_is_read():
    with pytest.raises(ValueError, match="product is 4"):
        j4.make_mesh(3, 2)
    with pytest.raises(ValueError, match="'data' and 'model'"):
        j4.load("nowhere", mesh=jax.make_mesh((4,), ("x",)))
    with (
        jax.set_mesh(mesh := jax.make_mesh((4,), ("model",))),
        pytest.raises(ValueError, match="set_mesh"),
    ):
        j4.load("nowhere", mesh=mesh)
    with pytest.raises(TypeError, match="make_mesh"):
        j4.load("nowhere", mesh=(2, 2))


def test_an_8_bit_cache_and_uneven_prompts_on_a_mesh(single, tokenizer):
    def add_bias(block):
        bias = np.linspace(-3, 3, block.k_proj.kernel.shape[1], dtype=np.float32)
        k_proj = dataclasses.replace(block.k_proj, bias=jax.numpy.asarray(bias))
        return block.replace(k_proj=k_proj)

    single = dataclasses.replace(single, layers=tuple(map(add_bias, single.layers)))
    model = j4.shard(single, j4.make_mesh(2, 2))
    assert share_on_a_device(model.empty_cache(4, 128, "int8")) == 0.25
    prompts = ["a", "b", "c", "Once upon a time" * 3]
    answers = [
        j4.generate(m, tokenizer, prompts, 4, cache="int8", chat=False) for m in (model, single)
    ]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss", "deepseek_v3", "lfm2", "phi3"]
)
def test_other_families_decode_and_train_as_on_one_device(family, tmp_path):
    warnings.filterwarnings("ignore", ".*(does not divide|takes sinks)")
    tokens = np.arange(32).reshape(2, 16)

    def results(mesh):
        model = j4.load(write(family, tmp_path), format=FORMAT, mesh=mesh)
        trainable, frozen = j4.partition(j4.add_lora(model, compute_dtype=jnp.float32))
        gradient = jax.grad(lambda t: next_token_loss(j4.combine(t, frozen), tokens)[0])(trainable)
        last, _ = prefill(model, tokens, model.empty_cache(2, 128))
        return model, jax.tree.leaves((last, gradient))

    (model, found), (_, wanted) = results(j4.make_mesh(2, 2)), results(None)
    assert_close(found, wanted)
    for name, stack in model.layers[1].kernels.items():
        assert not name.startswith("experts") or share_on_a_device(stack) == 0.5
