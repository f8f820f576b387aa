import os
import subprocess
import sys
from unittest import mock

import pytest

from jaxint4.cli import compilation_cache as cache

DAMAGE_AND_COMPILE = """
import jax
from jaxint4.cli.compilation_cache import enabled, user_folder

with enabled():
    jax.jit(jax.lax.sin)(1.0)
    (entry,) = user_folder("cache").glob("jit_sin-*")
    entry.write_bytes(b"cut short")
    jax.clear_caches()
    jax.jit(jax.lax.sin)(1.0)
assert entry.stat().st_size > 100
"""


@pytest.fixture
def config(monkeypatch, tmp_path):
    config = mock.Mock(jax_compilation_cache_dir=None)
    monkeypatch.setattr(cache, "jax", mock.Mock(config=config))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return config


def test_a_job_of_several_processes_keeps_no_compiled_code(config, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "127.0.0.1:1")
    with cache.enabled():
        config.update.assert_not_called()


def test_the_least_recently_used_entries_go_and_nothing_else(config, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "MOST_BYTES", 20)
    with cache.enabled():
        (folder := tmp_path / "jaxint4").mkdir()
        for age, name in enumerate(["b-cache", "c-cache", "a-cache", "notes"]):
            (folder / name).write_bytes(bytes(10))
            os.utime(folder / name, (100 - age, 0))
    assert sorted(path.name for path in folder.iterdir()) == ["b-cache", "c-cache", "notes"]


def test_a_damaged_entry_is_written_again(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", DAMAGE_AND_COMPILE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "compilation cache" not in done.stderr, done.stderr
