"""Other tools' layouts, read by pieces onto a mesh. It needs a process with four devices."""

import os
import subprocess
import sys
from pathlib import Path


def test_pieces_hold_the_same_bits_as_the_whole(tmp_path):
    command = [sys.executable, "-m", "tests.checkpoints.pieces", tmp_path]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=500)
