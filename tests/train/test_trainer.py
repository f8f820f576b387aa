import json
import shutil
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxint4 as j4
from jaxint4.core.trees.adapters import without_lora
from jaxint4.data.batches import Batches
from jaxint4.data.examples import Example
from jaxint4.train.trainer import Diverged, Trainer

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 64)).astype(np.float32)
Y = X[:, :8] * 2


@pytest.fixture(scope="module")
def tree():
    kernel = j4.quantize(RNG.normal(0, 0.1, (64, 8)).astype(np.float32), j4.NF4)
    return j4.add_lora({"kernel": kernel, "bias": jnp.zeros(8)}, 8)


def squared_error(tree, batch):
    x, y = batch
    return ((j4.matmul(x, tree["kernel"]) + tree["bias"] - y) ** 2).mean(), len(x)


def slices(*edges):
    return [(X[a:b], Y[a:b]) for a, b in zip((0, *edges), edges, strict=False)]


def test_any_tree_trains_and_its_base_stays(tree):
    before = jax.tree.map(np.array, tree)
    trainer = Trainer(tree, optax.adam(1e-2), squared_error, remat=True)
    tuned = trainer.fit(slices(100) * 60, held_out=slices(40, 100), evaluate_every=30)
    scores = [record["held_out_loss"] for record in trainer.history if "held_out_loss" in record]
    assert len(scores) == 3 and scores[-1] < scores[0] / 10
    assert scores[-1] == pytest.approx(float(squared_error(tuned, (X, Y))[0]), rel=1e-4)
    chex.assert_trees_all_equal(without_lora(tuned), without_lora(before))
    chex.assert_trees_all_equal(tree, before)


def test_a_batch_with_an_object_array_resumes_only_on_the_same_values(tree, tmp_path):
    def fit(name, steps):
        batch = {"rows": (X, Y), "names": np.array([name, None], object)}
        trainer = Trainer(tree, optax.sgd(0.1), loss, checkpoint_dir=tmp_path)
        trainer.fit([batch] * 2, steps=steps)
        return trainer.history

    def loss(tree, batch):
        return squared_error(tree, batch["rows"])

    fit("a", 1)
    with pytest.raises(ValueError, match="read other batches"):
        fit("b", 2)
    assert fit("a", 2)[-1]["step"] == 2


@pytest.mark.parametrize("edges", [(1, 100), (1, 1, 100)])
def test_accumulation_is_weighted_and_a_partial_window_counts(tree, edges):
    def fit(batches, **options):
        return Trainer(tree, optax.sgd(1.0), squared_error, include="bias", **options).fit(batches)

    whole, parts = fit(slices(100)), fit(slices(*edges), accumulate=4)
    assert np.abs(whole["kernel"].b).max() > 0.01
    np.testing.assert_allclose(parts["kernel"].b, whole["kernel"].b, atol=1e-3)
    np.testing.assert_allclose(parts["bias"], whole["bias"], atol=1e-5)


@pytest.fixture
def interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_resumed_run_ends_the_same(int4_model, tmp_path, interruptible):
    """Across an epoch's end, with dropout and shuffling, and stopped by Ctrl-C."""
    model = j4.add_lora(int4_model, 4, dropout=0.1, layers=["v_proj", "down_proj"])
    rows = RNG.integers(3, 259, (7, 12), np.int32)
    batches = Batches([Example(row, np.arange(12) > 4) for row in rows], 2, steps=6)

    def fit(name, batches):
        trainer = Trainer(model, optax.adamw(1e-2), checkpoint_dir=tmp_path / name)
        return trainer.fit(batches), [record.get("loss") for record in trainer.history]

    def interrupted():
        for index, batch in enumerate(batches):
            if index == 3:
                signal.raise_signal(signal.SIGINT)
            yield batch

    whole, losses = fit("whole", batches)
    with pytest.raises(KeyboardInterrupt):
        fit("resumed", interrupted())
    assert (tmp_path / "resumed/checkpoints/step-3").is_dir()
    (tmp_path / "resumed/checkpoints/step-5").mkdir()  # as a kill during a save leaves it
    resumed, resumed_losses = fit("resumed", batches)
    chex.assert_trees_all_equal(whole, resumed)
    assert losses == resumed_losses and whole.dtype == model.dtype
    states = [j4.load(tmp_path / name / "checkpoints/step-6") for name in ("whole", "resumed")]
    np.testing.assert_array_equal(states[0]["arrays"], states[1]["arrays"])
    lines = (tmp_path / "resumed/metrics.jsonl").read_text().splitlines()
    assert [(r["step"], r["tokens"]) for r in map(json.loads, lines)] == [
        (i + 1, 24) for i in range(6)
    ]
    assert (tmp_path / "resumed/loss.png").read_bytes().startswith(b"\x89PNG")


def test_another_run_is_not_resumed(tree, tmp_path):
    def fit(batches, tree=tree, **options):
        Trainer(tree, optax.adam(1e-2), squared_error, checkpoint_dir=tmp_path, **options).fit(
            batches
        )

    fit(slices(50))
    with pytest.raises(ValueError, match="other batches"):
        fit(slices(100) * 2)
    with pytest.raises(ValueError, match="different base"):
        fit(slices(50), tree | {"bias": jnp.ones(8)})
    with pytest.raises(ValueError, match="different seed"):
        fit(slices(50), seed=1)


def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(tree, tmp_path):
    optimizer = optax.sgd(lambda step: jnp.where(step < 3, 0.01, jnp.nan))
    trainer = Trainer(tree, optimizer, squared_error, checkpoint_dir=tmp_path, checkpoint_every=2)
    for steps in (4, 9):  # the last step of a run, and one in its middle
        with pytest.raises(Diverged, match=r"after step 4.*step-2"):
            trainer.fit(slices(100) * steps)
        assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-2"]
    assert np.isfinite(trainer.fit(slices(100) * 3)["kernel"].b).all()


def test_mistakes_are_named(tree, int4_model):
    model, adam = j4.add_lora(int4_model), optax.adam(1e-3)
    with pytest.raises(TypeError, match="needs a loss"):
        Trainer(tree, adam)
    with pytest.raises(TypeError, match="one number"):
        Trainer(tree, adam, lambda tree, batch: batch[0]).fit(slices(5))
    with pytest.raises(ValueError, match="nothing to train on"):
        Trainer(model, adam).fit([])
    with pytest.raises(ValueError, match="nothing to score"):
        Trainer(tree, adam, squared_error).fit(slices(5), held_out=[])
    with pytest.raises(ValueError, match="input_ids"):
        Trainer(model, adam).fit([{"input_ids": [[1, 2]]}])
    with pytest.raises(ValueError, match="outside the model's vocabulary"):
        Trainer(model, adam).fit([[[1, 999]]])


def test_a_run_is_replaced_only_by_a_whole_checkpoint(tree, tmp_path):
    def fit(batches, **options):
        trainer = Trainer(tree, optax.sgd(0.1), squared_error, checkpoint_dir=tmp_path, **options)
        trainer.fit(batches)
        return trainer.history[-1]["step"]

    saved = tmp_path / "checkpoints"
    fit(slices(50) * 3)
    metrics = (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(TypeError):
        fit([*slices(20), None], resume=False)
    assert (tmp_path / "metrics.jsonl").read_text() == metrics
    shutil.copytree(saved / "step-3", tmp_path / "old")
    assert fit(slices(20), resume=False) == 1

    (saved / "step-1").rename(saved / "next-1")  # as a kill before the old one went leaves them
    (tmp_path / "old").rename(saved / "step-3")
    assert fit(slices(20) * 2) == 2
    assert [path.name for path in saved.glob("*-[0-9]")] == ["step-2"]


def test_files_that_no_run_wrote_are_never_replaced(tree, tmp_path):
    def fit(folder, steps=1, **options):
        trainer = Trainer(tree, optax.sgd(0.1), squared_error, checkpoint_dir=folder, **options)
        trainer.fit(slices(50) * steps)

    for number, name in enumerate(["metrics.jsonl", "loss.png", "checkpoints/step-9/w.bin"]):
        (theirs := tmp_path / str(number) / name).parent.mkdir(parents=True)
        theirs.write_text("mine")
        with pytest.raises(FileExistsError, match="in the way"):
            fit(tmp_path / str(number), resume=False)
        assert theirs.read_text() == "mine"

    fit(run := tmp_path / "run")
    (note := run / "checkpoints/step-1/notes.txt").write_text("mine")
    j4.save(tree, model := run / "checkpoints/step-0")
    fit(run, 2)
    assert note.read_text() == "mine" and j4.load(model).keys() == tree.keys()
    shutil.copytree(model, run / "checkpoints/step-3")
    with pytest.raises(FileExistsError, match="step-3 is in the way"):
        fit(run, 3)


def test_an_old_result_never_passes_for_a_new_one(tree, tmp_path):
    def adamw(rate=1e-2, steps=4, decay=0.0):
        return optax.adamw(optax.cosine_decay_schedule(rate, steps), weight_decay=decay)

    def fit(optimizer, loss=squared_error, **options):
        return Trainer(tree, optimizer, loss, checkpoint_dir=tmp_path).fit(
            slices(50) * 4, **options
        )

    first = fit(adamw())
    for optimizer in (adamw(rate=1.1e-2), adamw(steps=5), adamw(decay=0.01)):
        with pytest.raises(ValueError, match="different learning rate, schedule or optimizer"):
            fit(optimizer)
    with pytest.raises(ValueError, match="different loss"):
        fit(adamw(), lambda tree, batch: squared_error(tree, batch)[0] ** 0.5)
    with pytest.raises(ValueError, match="at step 4, past 2"):
        fit(adamw(), steps=2)
    with pytest.warns(UserWarning, match="had finished already"):
        chex.assert_trees_all_equal(fit(adamw()), first)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (optax.MultiSteps(optax.sgd(1e-3), 8), optax.MultiSteps(optax.sgd(1e-1), 8)),
        (optax.MultiSteps(optax.adam(1e-3), 8), optax.MultiSteps(optax.adam(1e-3), 16)),
        (optax.sgd(1e-3), optax.sgd(-1e-3)),
    ],
)
def test_an_optimizer_that_waits_or_climbs_is_told_apart(tree, tmp_path, first, second):
    Trainer(tree, first, squared_error, checkpoint_dir=tmp_path).fit(slices(50) * 2)
    with pytest.raises(ValueError, match="different learning rate, schedule or optimizer"):
        Trainer(tree, second, squared_error, checkpoint_dir=tmp_path).fit(slices(50) * 2)


def test_a_loss_that_starts_alike_is_told_apart_by_its_gradient(tree, tmp_path):
    def fit(beta):
        def loss(tree, batch):
            error = squared_error(tree, batch)[0]
            return 1 + beta * (error - jax.lax.stop_gradient(error))

        Trainer(tree, optax.sgd(1e-3), loss, checkpoint_dir=tmp_path).fit(slices(50) * 2)

    fit(0.1)
    with pytest.raises(ValueError, match=r"different loss.*gradient_norm"):
        fit(0.5)
