"""What each release stored. Every later release must open it, so it is never written again.

Each `expected.safetensors` has what that release computed from the folders beside it.
"""

import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxint4 as j4
from jaxint4 import cli
from jaxint4.checkpoints import card
from jaxint4.core.trees.leaves import named_leaves

NATIVE, STORED = Path(__file__).parent / "version1", Path(__file__).parent / "release-0.1.0"
EXPECTED = load_file(STORED / "expected.safetensors")
TOKENS = np.array([[3, 11, 0, 7]])


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """The adapters name their bases by hub id, so that they hold no path."""
    folders = {"tiny/float": STORED / "float", "tiny/native": NATIVE}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: folders[name])


def factors(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(j4.partition(model)[0])])


def check_resumed(model, name):
    """Sums in 16 bits may differ a little. A lost optimizer state or other batches differ a lot."""
    before, wanted = EXPECTED[f"{name}/factors"], EXPECTED[f"{name}/resumed"]
    assert np.linalg.norm(factors(model) - wanted) < 0.05 * np.linalg.norm(wanted - before)


def test_a_model_in_every_format():
    model, expected = j4.load(NATIVE), json.loads((NATIVE / "expected.json").read_text())
    logits = jax.jit(lambda model, tokens: model(tokens))(model, jnp.array(expected["tokens"]))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    assert model.layers[0].q_proj.kernel.format == j4.NF4


@pytest.mark.parametrize("name", ["finetuned", "adapter", "model"])
def test_adapted_models_give_the_same_logits(name):
    # An adapter's inputs are rounded to bfloat16, so a last bit before it can move this much.
    np.testing.assert_allclose(j4.load(STORED / name)(TOKENS)[..., :12], EXPECTED[name], atol=0.02)


def test_what_travels_with_the_weights():
    assert j4.load_tokenizer(STORED / "finetuned").encode("a") == [1, 100]
    assert card.read(STORED / "model") == j4.Card("tiny/float", "nearest", {"KL": 0.125})
    assert j4.load(STORED / "model").layers[0].q_proj.kernel.dropout == 0.1
    moved = j4.load(STORED / "float", adapter=STORED / "finetuned")
    np.testing.assert_array_equal(factors(moved), EXPECTED["finetuned/factors"])


def test_a_plain_tree():
    tree = j4.load(STORED / "tree")
    weights = {f"tree/{leaf.names[0]}": leaf.value for leaf in named_leaves(tree["weights"])}
    assert weights.keys() == {name for name in EXPECTED if "tree/" in name} - {"tree/layer"}
    for name, weight in weights.items():
        np.testing.assert_allclose(j4.dequantize(weight, "float32"), EXPECTED[name], atol=1e-6)
    assert tree["rest"].pop(6) == jax.random.key(7)
    arrays = jnp.arange(2, dtype="bfloat16"), jnp.zeros((0, 3))
    wanted = {3: [None, True, 1.5, "é", arrays], 4: {}, 5: np.array([2**40 + 1])}
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), tree["rest"], wanted
    )

    layer = j4.add_lora(j4.quantize(nnx.Linear(16, 4, rngs=nnx.Rngs(1)), j4.NF4), 2)
    nnx.update(layer, tree["layer"])
    found = j4.dequantize(layer, "float32").kernel[...]
    np.testing.assert_allclose(found, EXPECTED["tree/layer"], atol=1e-6)


def test_a_run_of_finetune_resumes(tmp_path):
    out = shutil.copytree(STORED / "finetuned", tmp_path / "out")
    options = "--rank 2 --batch-size 3 --learning-rate 0.02 --held-out 2 --dropout 0.1 --seed 5"
    given = ["tiny/float", str(STORED / "sums.jsonl"), str(out), "--steps=4", "--resume"]
    cli.app(["finetune", *given, *options.split()], standalone_mode=False)
    check_resumed(j4.load(out), "finetuned")
    old, new = ((x / "metrics.jsonl").read_text().splitlines() for x in (STORED / "finetuned", out))
    assert new[:2] == old[:2]  # with their timings, so those steps were not taken again


def test_a_run_of_the_trainer_resumes(tmp_path):
    def loss(tree, batch):
        return jnp.square(j4.matmul(batch, tree["kernel"]) - 1).mean()

    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    weight = j4.quantize(jnp.sin(jnp.arange(128.0)).reshape(32, 4), j4.NF4)
    tree = j4.add_lora({"kernel": weight}, 2, key=jax.random.key(0))
    trainer = j4.Trainer(tree, optax.adamw(0.02), loss, checkpoint_dir=folder)
    # Stored, since a resumed run checks their bits, and a cosine's last bit varies by version.
    batches = load_file(STORED / "run-batches.safetensors")["batches"]
    check_resumed(trainer.fit(list(batches)), "run")
    first = (STORED / "run" / "metrics.jsonl").read_text().splitlines()[0]
    assert trainer.history[1] == json.loads(first)


@pytest.mark.parametrize("name", ["rotated", "w4a8", "smoothed"])
def test_version_2_from_release_0_2_0_means_what_it_did(name):
    folder = Path(__file__).parent / "release-0.2.0"
    weight, wanted = j4.load(folder / "tree")[name], load_file(folder / "expected.safetensors")
    np.testing.assert_allclose(j4.dequantize(weight), wanted[f"{name}.weight"], atol=1e-5)
    np.testing.assert_allclose(j4.matmul(wanted["x"], weight), wanted[f"{name}.product"], atol=1e-4)
