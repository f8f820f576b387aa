import dataclasses
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4 import cli
from jaxint4.calibration import mixed, pipeline, tuning
from jaxint4.calibration.networks import folding
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.calibration.text import corpus
from jaxint4.core.trees.leaves import map_weights

TOKENS = np.random.default_rng(0).integers(3, 259, (4, 400))


def kl(model, reference):
    return j4.evaluate(model, TOKENS, reference).kl


def same(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, one, other))


def edited(model, path, change):
    return map_weights(lambda name, weight: change(weight) if name == path else weight, model)


@pytest.fixture(scope="module")
def best(float_model):
    return pipeline.run(float_model)


def test_best_is_an_ordinary_model_that_beats_rounding(best, float_model, int4_model):
    assert jax.tree.structure(best.model) == jax.tree.structure(int4_model)
    assert j4.summary(best.model).nbytes == j4.summary(int4_model).nbytes
    assert kl(best.model, float_model) < 0.9 * kl(int4_model, float_model)
    assert len(best.errors) == 14 and max(best.errors.values()) < 1 and not best.notes
    assert (best.text.fitting[:, 0] == 1).all() and 1 not in best.text.fitting[:, 200]


def test_awq_harms_no_layer_and_leaves_skipped_ones_alone(float_model):
    found = pipeline.run(float_model, method="awq", skip="layers/0/v_proj")
    assert same(found.model.layers[0].v_proj, float_model.layers[0].v_proj)
    assert found.model.files.json("config.json")["jaxint4_rescaled"]  # which PEFT adapters check
    assert len(found.errors) == 13 and max(found.errors.values()) <= 1
    nearest = j4.quantize(float_model, skip="layers/0/v_proj")
    assert kl(found.model, float_model) < kl(nearest, float_model)


def test_awq_takes_inputs_of_any_size(float_model):
    sizes = jnp.ones(64, jnp.float16).at[:3].set(jnp.array([0, 1e-6, 1e4], jnp.float16))
    block = float_model.layers[0].replace(input_layernorm=sizes)
    formats, stream = dict.fromkeys(block.kernels, j4.INT4), Decoder(float_model).embed(TOKENS[:2])
    scaled, _, solutions = folding.solve_awq(block, stream, formats, str)
    solved = scaled.with_kernels({name: one.weight for name, one in solutions.items()})
    assert all(one.error <= 1 for one in solutions.values())
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(j4.dequantize(solved)))


def test_a_run_resumes_unless_something_changed(best, float_model, tmp_path):
    def run(stop=1001, model=float_model, **options):
        seen = []

        def progress(done, total):
            seen.append(done)
            if done >= stop:
                raise KeyboardInterrupt

        return j4.calibrate(model, checkpoint_dir=tmp_path, progress=progress, **options), seen

    (tmp_path / "mine.txt").write_text("kept")
    with pytest.raises(KeyboardInterrupt):
        run(stop=500)
    model, seen = run()
    assert seen == [1000] and same(model, best.model)
    next(tmp_path.glob("*part-0*")).write_bytes(b"cut short")
    model, seen = run()
    assert len(seen) == 2 and same(model, best.model)

    other = edited(float_model, "layers/1/up_proj/kernel", lambda w: w.at[0, 0].add(1))
    for change in ({"model": other}, {"seed": 1}, {"data": TOKENS[:1, :5]}):
        assert run(**change)[1][0] < 10
    assert (tmp_path / "mine.txt").read_text() == "kept"


def test_the_users_text_is_mixed_in_and_some_is_held_out(float_model):
    def gather(given):
        return corpus.gather(float_model, given, 8, 0, lambda *_: None)

    text = gather(np.repeat(np.arange(100, 120), 399))
    theirs = (text.fitting[:, 1:] == text.fitting[:, -1:]).all(1)
    assert theirs.tolist() == [False, True] * 4 and len(text.given) == 3
    assert not np.isin(text.given[:, 1], text.fitting[theirs, 1]).any()
    little = gather(np.array([7, 8, 9]))
    assert little.fitting.shape == (8, 400) and little.fitting[0, :4].tolist() == [1, 7, 8, 9]


def test_bits_go_where_they_undo_most():
    small, wide = j4.Format(group_size=32), j4.Format("int8")
    options = {
        "frail": {j4.INT4: (4, 100), small: (5, 95), wide: (8, 1), None: (16, 0)},
        "sturdy": {j4.INT4: (4, 10), small: (5, 7), wide: (8, 0.1), None: (16, 0)},
    }
    assert mixed.allocate(options, 8) == {"frail": j4.INT4, "sturdy": j4.INT4}
    assert mixed.allocate(options, 13) == {"frail": wide, "sturdy": small}
    assert mixed.allocate(options, 24) == {"frail": None, "sturdy": wide}


def test_tuning_repairs_scales_and_keeps_codes(float_model, int4_model):
    def shrunk(weight):
        return dataclasses.replace(weight, scales=weight.scales * 0.8)

    student = edited(int4_model, "layers/0/down_proj/kernel", shrunk)
    networks = Decoder(student), Decoder(float_model)
    tuned = tuning.tune(*networks, np.tile(TOKENS, (8, 1)), 1e-2, lambda *_: None).tree
    assert kl(tuned, float_model) < kl(int4_model, float_model) < kl(student, float_model)
    assert same(tuned.layers[0].down_proj.kernel.words, student.layers[0].down_proj.kernel.words)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"method": "magic"}, ValueError, "method must be one of best"),
        ({"fmt": "int4"}, TypeError, "must be a jaxint4.Format"),
        ({"skip": "q_porj"}, ValueError, "matches nothing.*q_proj"),
        ({"data": "some text"}, TypeError, "token ids"),
        ({"data": [[1, 999]]}, ValueError, "outside the model's vocabulary"),
        ({"data": np.zeros((0, 8), int)}, ValueError, "not empty"),
        ({"bits": 4.0}, ValueError, "at least the 4.3"),
        ({"bits": float("nan")}, ValueError, "bits must be"),
        ({"smooth": 0.5}, TypeError, "smooth must be"),
        ({"smooth": False, "method": "awq"}, ValueError, "cannot be turned off"),
        ({"effort": 0}, ValueError, "effort must be"),
    ],
)
def test_mistakes_are_refused(float_model, options, kind, message):
    with pytest.raises(kind, match=message):
        j4.calibrate(float_model, **options)


def test_unusable_weights_are_named(float_model, int4_model):
    with pytest.raises(ValueError, match="q_proj/kernel is quantized"):
        j4.calibrate(int4_model)
    path = "layers/1/gate_proj/kernel"
    with pytest.raises(ValueError, match=f"{path} met NaN"):
        j4.calibrate(edited(float_model, path, lambda w: w.at[0, 0].set(np.nan)))
    huge = edited(float_model, "layers/1/post_attention_layernorm", lambda w: np.float32(1e30) * w)
    with pytest.raises(ValueError, match="layers/1/down_proj/kernel met NaN"):
        j4.calibrate(huge)


def test_the_command(best, float_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def quantize(out, *flags):
        arguments = ["quantize", str(float_folder), str(tmp_path / out), "--json", *flags]
        cli.app(arguments, standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    figures = quantize("plain")["kl"]["the model's own text"]
    assert same(j4.load(tmp_path / "plain").layers, best.model.layers)
    expected = j4.evaluate(best.model, best.text.own, j4.load(float_folder)).kl
    assert figures["best"] == pytest.approx(expected, rel=0.02) and expected < figures["nearest"]

    rows = ({"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(80))
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert not list((tmp_path / "cache").rglob("*stage"))
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)  # it runs even where it could not resume
    finer = quantize("finer", "--data", str(tmp_path / "sums.jsonl"), "--bits", "4.45")
    assert 4.4 < finer["linear_bits"] <= 4.45
    assert finer["kl"]["your text"]["best"] < finer["kl"]["your text"]["nearest"]
    with pytest.raises(ValueError, match="awq layout"):
        quantize("refused", "--grid", "nf4", "--layout", "awq")
    assert "Calibrating" not in capsys.readouterr().err
