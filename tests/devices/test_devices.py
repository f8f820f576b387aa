"""Several devices and several processes, all simulated on this machine's CPU."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.cli.devices import open_mesh
from tests.devices.models import wide_checkpoint

ROOT = Path(__file__).parents[2]
ON_CPU = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


@pytest.mark.slow
def test_four_devices():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n0",
        "--tb=short",
        "tests/devices/on_four.py",
    ]
    env = ON_CPU | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def run_pair(base, out, run):
    """Returns the second process's status. If it dies, the first is ended, as a scheduler would."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    # A user's own cache of compiled code must not hang the second job.
    job["JAX_COMPILATION_CACHE_DIR"] = str(out / "compiled")
    job["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    env = ON_CPU | job | {"JAX_NUM_PROCESSES": "2", "JAX_NUM_CPU_DEVICES": "1"}
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.devices.worker", base, out, run]
    pair = [subprocess.Popen(command, cwd=ROOT, env=env | {"JAX_PROCESS_ID": i}) for i in "01"]
    try:
        return pair[1].wait(400) or pair[0].wait(60)
    finally:
        for process in pair:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_job_that_loses_a_process_resumes_to_the_same_result(make_checkpoint, tmp_path):
    base = wide_checkpoint(make_checkpoint)
    assert run_pair(base, tmp_path, "first") == -signal.SIGKILL
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == ["step-2"]
    assert run_pair(base, tmp_path, "again") == 0

    unbroken, *resumed = (
        json.loads((tmp_path / f"{name}.json").read_text())
        for name in ("first-1", "again-0", "again-1")
    )
    assert resumed[0] == resumed[1]
    assert (resumed[0]["losses"], resumed[0]["factors"]) == (
        unbroken["losses"],
        unbroken["factors"],
    )
    assert unbroken["losses"][-1] < unbroken["losses"][0]
    assert unbroken["read"] < 0.51 * (base / "model.safetensors").stat().st_size
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 4

    alone = j4.load(tmp_path / "model")
    for found, wanted in zip(
        jax.tree.leaves(j4.partition(alone)[0]), unbroken["factors"], strict=True
    ):
        np.testing.assert_array_equal(found, np.float32(wanted))
    assert j4.generate(alone, j4.load_tokenizer(base), "Hi", 4) == resumed[0]["answer"]


@pytest.mark.parametrize("text", ["4", "2x2", "data=2,data=2", "tensor=2", "model=two", ""])
def test_a_misspelt_mesh_is_refused(text):
    with pytest.raises(ValueError, match="data=2,model=4"):
        open_mesh(text)
