import contextlib
import functools
import itertools
import os
import resource
import shutil
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxint4 as j4
from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.folder import staged
from jaxint4.checkpoints.native import store as native


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def used(float_folder, tmp_path):
    folder = shutil.copytree(float_folder, tmp_path / "used")
    (folder / "notes.txt").write_text("mine")
    return folder


def test_a_folder_in_use_is_refused(float_model, used):
    before = contents(used)
    with pytest.raises(FileExistsError, match="not empty"):
        j4.save(float_model, used)
    with pytest.raises(NotADirectoryError, match="is a file"):
        j4.save(float_model, used / "notes.txt", overwrite=True)
    assert contents(used) == before


def test_overwrite_replaces_the_checkpoint_alone(int4_model, used):
    j4.save(int4_model, used, overwrite=True)
    assert {path.name for path in used.iterdir()} == {
        *("config.json", "tokenizer.json", "tokenizer_config.json"),
        *("jaxint4.json", "jaxint4.orbax", "notes.txt"),
    }


def test_overwrite_spares_a_config_that_is_no_checkpoints(float_model, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="in the way"):
        j4.save(float_model, tmp_path, overwrite=True)


@pytest.mark.parametrize("renames", range(9))
def test_an_interruption_at_any_move_loses_nothing(int4_model, used, monkeypatch, renames):
    before, rename, count = contents(used), Path.rename, iter(range(99))

    def interrupt(old, new):
        rename(old, new)
        if next(count) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt)
    with pytest.raises(KeyboardInterrupt):
        j4.save(int4_model, used, "dense", overwrite=True)
    assert contents(used) == before


@pytest.fixture(scope="module")
def watching():
    """Calls a function before each change to a file. A kill there leaves what it sees."""
    calls = []

    def hook(event, _):
        if calls and event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"):
            call = calls.pop()  # so that it does not watch itself
            call()
            calls.append(call)

    @contextlib.contextmanager
    def watch(call):
        calls.append(call)
        try:
            yield
        finally:
            calls.clear()

    sys.addaudithook(hook)
    return watch


def states_during(watching, action, folder):
    states = []
    with watching(lambda: states.append(contents(folder))):
        action()
    return [state for state, _ in itertools.groupby(states)]


def restore(state, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, data in sorted(state.items()):
        (folder / name).mkdir() if data is False else (folder / name).write_bytes(data)
    return folder


def visible(state):
    return {name: data for name, data in state.items() if not str(name).startswith(".")}


@pytest.mark.parametrize("replacing", [True, False])
def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(
    watching, int4_model, used, tmp_path, monkeypatch, replacing
):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only slow: a kill loses no cached page
    folder, copy = used if replacing else restore({}, tmp_path / "new"), tmp_path / "copy"
    before = contents(folder)
    save = functools.partial(j4.save, int4_model, layout="dense", overwrite=replacing)
    states = states_during(watching, lambda: save(folder), folder)
    after, mixed = contents(folder), []
    for state in states:
        if visible(state) not in (before, after):
            assert Path("model.safetensors") not in state  # so no other tool loads it
            mixed.append(state)
        locate(restore(state, copy))
        assert visible(contents(copy)) == (after if visible(state) == after else before)
    assert len(mixed) >= 4
    for state in states_during(watching, lambda: locate(copy), restore(mixed[-1], copy)):
        locate(restore(state, copy))  # killed again, while putting the old one back
        assert visible(contents(copy)) == before
    for state in (states[len(states) // 4], mixed[0], mixed[-1]):
        save(restore(state, copy))
        assert contents(copy) == after


@pytest.mark.parametrize("name", ["../notes.txt", ".."])
def test_recovery_moves_nothing_outside_the_folder(used, name):
    for part in ("new/a", "old"):
        (used / ".jaxint4-saving" / part).mkdir(parents=True)
    (used / ".jaxint4-saving" / "coming").write_text(f"{name}\0")
    with pytest.raises(ValueError, match="not what a save leaves"):
        j4.load(used)


@contextlib.contextmanager
def files_up_to(size):
    """A write past this fails, as on a full disk, in Python and in the libraries alike."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("layout", ["native", "dense", "peft"])
def test_a_full_disk_changes_nothing(float_model, used, tmp_path, layout, caplog):
    model = j4.add_lora(float_model, 2, layers="q_proj") if layout == "peft" else float_model
    before, hook = contents(tmp_path), sys.unraisablehook
    for folder, size in itertools.product((used, tmp_path / "a" / "b"), (100, 20_000)):
        with (
            pytest.raises(OSError, match="could not be written, and is as it was: File too large"),
            files_up_to(size),
        ):
            j4.save(model, folder, layout, overwrite=True)
        assert contents(tmp_path) == before
    assert "Traceback" not in caplog.text and sys.unraisablehook is hook


def test_what_a_killed_save_left_is_no_obstacle(float_model, tmp_path):
    (tmp_path / ".jaxint4-saving" / "half").mkdir(parents=True)
    (tmp_path / ".jaxint4-lock").touch()
    j4.save(float_model, tmp_path, "dense")
    assert not list(tmp_path.glob(".*"))


def test_two_saves_at_once_do_not_mix(float_model, tmp_path):
    with staged(tmp_path, False), pytest.raises(FileExistsError, match="under way"):
        j4.save(float_model, tmp_path)


def test_a_stray_file_among_the_new_ones_does_not_undo_a_save(tmp_path):
    j4.save({"x": np.zeros(1)}, tmp_path)
    with staged(tmp_path, overwrite=True) as staging:
        native.write({"x": np.ones(1)}, staging)
        (staging / ".DS_Store").touch()
    assert j4.load(tmp_path)["x"].tolist() == [1]


def test_overwriting_a_plain_tree_spares_a_config_beside_it(int4_model, tmp_path):
    j4.save({"w": int4_model.norm}, tmp_path)
    (tmp_path / "config.json").write_text("mine")
    j4.save({"v": int4_model.norm}, tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match=r"config\.json is in the way"):
        j4.save(int4_model, tmp_path, overwrite=True)
    assert (tmp_path / "config.json").read_text() == "mine" and "v" in j4.load(tmp_path)


def test_overwrite_spares_other_weights_beside_the_checkpoint(int4_model, tmp_path):
    j4.save(int4_model, tmp_path)
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(FileExistsError, match=r"model\.safetensors is in the way"):
        j4.save(int4_model, tmp_path, overwrite=True)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_never_becomes_a_folder(int4_model, float_model, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    url, adapted = kind("gs://bucket/a.html"), j4.add_lora(int4_model, 1, layers="0/q_proj")
    for write in (
        lambda: j4.save(int4_model, url),
        lambda: j4.save_adapter(adapted, url, "base"),
        lambda: j4.Trainer(adapted, optax.sgd(1), checkpoint_dir=url),
        lambda: j4.calibrate(float_model, checkpoint_dir=url),
        lambda: j4.report(int4_model, url),
        lambda: j4.load(url),
    ):
        with pytest.raises(ValueError, match="gs:// is a URL"):
            write()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["tokenizer.model", "additional_chat_templates/notes.md"])
def test_a_tokenizer_file_is_replaced_only_if_we_wrote_it(make_checkpoint, tmp_path, name):
    (source := make_checkpoint()).joinpath("vocab.json").write_text("{}")
    j4.save(j4.load(source), tmp_path)
    j4.save(model := j4.load(make_checkpoint()), tmp_path, overwrite=True)
    assert not (tmp_path / "vocab.json").exists()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="is in the way"):
        j4.save(model, tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"
