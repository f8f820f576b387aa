"""What NVIDIA's compiler makes of the kernels. No GPU is needed."""

import importlib.util
import json
import os
import pathlib
import subprocess
import sys

import pytest

from pallas_kernels.gpu.mosaic import Target

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("nvidia")
    or not any(
        any(pathlib.Path(root).glob("*/bin/nvdisasm"))
        for root in importlib.util.find_spec("nvidia").submodule_search_locations
    ),
    reason="needs the CUDA compilers: uv run --group sass pytest",
)


def most_instructions(sm, name):
    """For each weight in the main loop. Hopper's memory keeps up with about five."""
    return 3.6 if sm == 90 and "x8192T" not in name else 4.7 if sm == 90 else 7


@pytest.mark.parametrize("sm", [80, 89, 90, 100, 120])
def test_kernels_fit_the_device(sm, tmp_path):
    dumps = {
        "MOSAIC_GPU_DUMP_PTX": "1",
        "MOSAIC_GPU_DUMP_TO": str(tmp_path),
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, "-m", "tests.gpu.machine_code", str(sm)]
    root = pathlib.Path(__file__).parents[2]
    output = subprocess.check_output(command, env=os.environ | dumps, cwd=root, text=True)
    found = json.loads(output.splitlines()[-1])

    assert found["small"] and found["full"]
    for name, kernel in (found["small"] | found["full"] | found["attention"]).items():
        assert kernel["shared"] <= Target(sm).shared_bytes, name
        assert not kernel["serialized"], name
        assert kernel["spilled"] == 0 or "dim=256" in name, name
    for name, kernel in found["full"].items():
        assert kernel["per_weight"] <= most_instructions(sm, name), name
