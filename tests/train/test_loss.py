import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxint4 as j4
from jaxint4.data.batches import pack
from jaxint4.data.examples import Example
from jaxint4.train.cross_entropy import cross_entropy
from jaxint4.train.loss import next_token_loss

RNG = np.random.default_rng(0)


def example(*tokens):
    return Example(np.int32(tokens), np.ones(len(tokens), bool))


def summed(model, tokens):
    logits = model([tokens])[0, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).sum()


@pytest.mark.parametrize("kind", ["dense", "adapted"])
def test_cross_entropy_matches_the_plain_one(kind):
    hidden, head = (RNG.normal(size=s).astype(np.float32) for s in ((2, 150, 64), (1000, 64)))
    targets = np.where(RNG.random((2, 150)) < 0.6, RNG.integers(1000, size=(2, 150)), -1)
    trainable, frozen = head, None
    if kind == "adapted":
        adapted = j4.add_lora(j4.quantize(head, axes=1), compute_dtype="float32")
        trainable, frozen = j4.partition(adapted)

    def weight(trainable):
        return trainable if frozen is None else j4.combine(trainable, frozen)

    def plain(x, trainable):
        logits = x @ j4.dequantize(weight(trainable)).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(
            where=targets >= 0
        )

    found, wanted = (
        jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, trainable)
        for loss in (lambda x, t: cross_entropy(x, weight(t), targets)[0], plain)
    )
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_the_logits_are_never_all_held():
    rows, vocab = 8192, 20_000
    shapes = ((rows, 64), "float32"), ((vocab, 64), "float32"), ((rows,), "int32")
    gradient = jax.jit(jax.grad(lambda *operands: cross_entropy(*operands)[0]))
    compiled = gradient.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows * vocab / 2


def test_packed_examples_score_as_they_do_alone(int4_model):
    """Each ends with the padding's id, which is a target there and nowhere else."""
    first, second = example(5, 9, 0), example(1, 7, 8, 30, 40, 41, 6, 0)
    wanted = summed(int4_model, first.tokens) + summed(int4_model, second.tokens)
    batch = pack([first, second], 32)
    assert batch["positions"][0, :5].tolist() == [0, 1, 2, 0, 1]
    for left_out in ("", "positions", "segments"):
        loss, count = next_token_loss(int4_model, {k: v for k, v in batch.items() if k != left_out})
        assert count == 9
        assert float(loss) * 9 == pytest.approx(float(wanted), rel=1e-5)


def test_an_example_does_not_see_its_neighbour(int4_model):
    second = example(*range(10, 60))
    losses = [
        next_token_loss(int4_model, pack([Example(tokens, np.zeros(7, bool)), second], 64))[0]
        for tokens in RNG.integers(259, size=(2, 7), dtype=np.int32)
    ]
    assert losses[0] == losses[1]


def test_rematerialization_keeps_less_and_changes_nothing(int4_model):
    trainable, frozen = j4.partition(j4.add_lora(int4_model, 4, layers="v_proj"))
    tokens = RNG.integers(259, size=(4, 64))
    pulls = [
        jax.vjp(
            lambda t, r=r: next_token_loss(j4.combine(t, frozen), tokens, remat=r)[0], trainable
        )[1]
        for r in (False, True)
    ]
    kept = [sum(leaf.nbytes for leaf in jax.tree.leaves(pull)) for pull in pulls]
    assert kept[1] < kept[0] / 2
    for plain, again in zip(
        *(jax.tree.leaves(pull(jnp.float32(1))) for pull in pulls), strict=True
    ):
        np.testing.assert_allclose(plain, again, atol=1e-4)
