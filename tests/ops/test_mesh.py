import os
import subprocess
import sys
from pathlib import Path


def test_rounded_and_adapted_products_on_two_devices():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command, root = [sys.executable, "-m", "tests.ops.on_mesh"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
