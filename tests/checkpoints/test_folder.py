import shutil
from pathlib import Path

import pytest

import jaxint4 as j4
from jaxint4.checkpoints import dense
from jaxint4.checkpoints.folder import staged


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


def test_a_full_disk_leaves_no_folder(float_model, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left")

    monkeypatch.setattr(dense, "write_tensors", fail)
    with pytest.raises(OSError, match="No space"):
        j4.save(float_model, tmp_path / "new", "dense")
    assert not any(tmp_path.iterdir())


def test_what_a_killed_save_left_is_no_obstacle(float_model, tmp_path):
    (tmp_path / ".jaxint4-saving" / "half").mkdir(parents=True)
    (tmp_path / ".jaxint4-lock").touch()
    j4.save(float_model, tmp_path, "dense")
    assert not list(tmp_path.glob(".*"))


def test_two_saves_at_once_do_not_mix(float_model, tmp_path):
    with staged(tmp_path, False), pytest.raises(FileExistsError, match="under way"):
        j4.save(float_model, tmp_path)
