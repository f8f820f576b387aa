"""Importing the library leaves the process as it was."""

import os
import subprocess
import sys

CHECK = """
import logging, os, pkgutil, signal, threading
import jax, numpy as np

def settings():
    return {
        "jax": {name: jax.config.values[name] for name in names},
        "environment": dict(os.environ),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)],
        "threads": threading.active_count(),
        "numpy": np.geterr(),
    }

names = list(jax.config.values)
before = settings()
import jaxint4
for name in jaxint4.__all__:
    getattr(jaxint4, name)
import jaxint4.cli
changed = [key for key, now in settings().items() if now != before[key]]
assert not changed, changed

# The kernels, which load on first use, start no device either.
for package in ("jaxint4", "pallas_kernels"):
    for module in pkgutil.walk_packages(__import__(package).__path__, package + "."):
        __import__(module.name)
"""


def test_import_changes_no_setting_and_starts_no_device():
    # Starting any device raises, since there is no such platform.
    env = os.environ | {"JAX_PLATFORMS": "none_at_all"}
    done = subprocess.run([sys.executable, "-c", CHECK], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
