import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxint4 as j4
from jaxint4.core.trees.adapters import without_lora
from jaxint4.data.batches import pack_all
from jaxint4.merging.overshoot import with_overshoot
from jaxint4.train.loss import mean_loss

RNG = np.random.default_rng(0)


def test_the_merge_keeps_what_rounding_erases(int4_model, tokenizer):
    rows = [{"prompt": f"{i} + {i}", "completion": f"That makes {2 * i}."} for i in range(80)]
    examples = j4.read_examples(rows, tokenizer)
    trainer = j4.Trainer(j4.add_lora(int4_model), optax.adam(1e-3))
    tuned = trainer.fit(j4.Batches(examples[16:], steps=12))
    assert np.abs(tuned.layers[0].up_proj.kernel.update()).max() < 0.03  # half a step

    reports, options = [], {"held_out": examples[:16], "steps": 2}
    j4.merge_lora(tuned, method="nearest", report=reports.append, **options)
    merged = j4.merge_lora(tuned, examples[16:], report=reports.append, **options)
    nearest, best = reports
    assert nearest.gain_kept < 0.3 and best.gain_kept > 0.7
    assert best.merged_loss == pytest.approx(mean_loss(merged, pack_all(examples[:16])), rel=0.01)
    assert jax.tree.structure(merged) == jax.tree.structure(int4_model)
    assert j4.summary(merged).nbytes == j4.summary(int4_model).nbytes

    other_labels = [example._replace(mask=~example.mask) for example in examples[16:]]
    again = j4.merge_lora(tuned, other_labels, report=None, **options)
    np.testing.assert_array_equal(again([[1, 5, 9]]), merged([[1, 5, 9]]))


def test_only_the_tied_head_adapted(int4_model, tmp_path, capsys):
    trainable, frozen = j4.partition(j4.add_lora(int4_model, layers="lm_head"))
    model = j4.combine(
        jax.tree.map(lambda a: a + 0.01 * RNG.normal(size=a.shape), trainable), frozen
    )
    merged = j4.merge_lora(model, RNG.integers(259, size=(9, 20)))
    assert "base" in capsys.readouterr().err
    j4.save(merged, tmp_path)
    loaded, tokens = j4.load(tmp_path), [[1, 5, 9]]
    assert not loaded.config.tied
    np.testing.assert_array_equal(loaded.embed_tokens, int4_model.embed_tokens)
    np.testing.assert_array_equal(loaded(tokens), merged(tokens))
    np.testing.assert_allclose(loaded(tokens), model(tokens), atol=0.02)


@pytest.mark.parametrize("kind", ["plain", "permuted", "stack"])
def test_a_bare_weight_needs_its_inputs(kind):
    stack = (2,) * (kind == "stack")
    base = j4.quantize(jnp.float32(RNG.normal(size=(*stack, 128, 16))), j4.NF4)
    if kind == "permuted":
        base = dataclasses.replace(base, order=jnp.int32(RNG.permutation(128)))
    a, b = (jnp.float32(RNG.normal(0, 0.08, (*stack, *s))) for s in ((128, 4), (4, 16)))
    tree = {"kernel": j4.LoraArray(base, a, b)}
    x = jnp.float32(RNG.normal(size=(*stack, 300, 4)) @ RNG.normal(size=(4, 128)))
    with pytest.raises(ValueError, match=r"'kernel'.*method='nearest'"):
        j4.merge_lora(tree)
    with pytest.raises(ValueError, match="inputs of kernel"):
        j4.merge_lora(tree, x[..., :5])

    def error(merged):
        return jnp.linalg.norm(j4.matmul(x, merged["kernel"]) - j4.matmul(x, tree["kernel"]))

    lost = error(without_lora(tree))
    assert 0.7 * lost < error(j4.merge_lora(tree, method="nearest")) < 1.3 * lost
    assert error(j4.merge_lora(tree, {"kernel": x})) < 0.6 * lost
    assert error(j4.merge_lora(tree, method="dense")) < 0.02 * lost


def test_mistakes_are_named(int4_model):
    with pytest.raises(ValueError, match="no adapters"):
        j4.merge_lora(int4_model)
    model = j4.add_lora(int4_model)
    for data, message in [
        ([], "empty"),
        (np.array([[1, 999]]), "vocabulary"),
        ([[1]], "two tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            j4.merge_lora(model, data)
    with pytest.raises(ValueError, match="method must be"):
        j4.merge_lora(model, method="gptq")


@pytest.mark.parametrize(
    ("share", "lowest", "highest"),
    [
        (lambda c: 0.97 * c, 1, 1),
        (lambda c: 0.9 * c, 1.06, 1.16),
        (lambda c: max(c - 5, 0) / 4, 8.5, 9.5),  # nothing moves at first
        (lambda c: 0.5 * c if c < 1.4 else np.nan, 1.1, 1.4),  # too noisy beyond
        (lambda c: 0.5 / c, 1, 1),
    ],
)
def test_the_aim_brings_the_share_to_one_where_it_can(share, lowest, highest):
    weight = j4.LoraArray(j4.quantize(jnp.ones((8, 1))), np.ones((8, 1)), np.ones((1, 1)))
    assert lowest <= with_overshoot(weight, lambda teacher: teacher.b.item(), share) <= highest


@pytest.mark.parametrize("grid", ["int4", "int8"])
@pytest.mark.parametrize("method", ["nearest", "best"])
def test_a_zero_adapter_keeps_every_code_even_the_lowest(grid, method):
    """Other tools' symmetric weights use -8 and -128, which plain rounding here never writes."""
    base = j4.quantize(jnp.ones((64, 8)), j4.Format(grid, symmetric=True))
    words = RNG.integers(0, 2**32, base.words.shape, np.uint32)
    base = dataclasses.replace(base, words=jnp.asarray(words).at[:, 0].set(0))
    assert base.codes().min() == -base.format.midpoint
    inputs = RNG.normal(size=(256, 64)).astype(np.float32)
    merged = j4.merge_lora(j4.add_lora(base, 2), inputs, method=method)
    np.testing.assert_array_equal(merged.codes(), base.codes())
