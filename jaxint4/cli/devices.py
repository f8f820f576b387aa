"""`--mesh`, and joining the other processes of a job."""

import os
import re
from typing import Any

import jax
from jax.sharding import Mesh

from jaxint4.core.trees.meshes import make_mesh

_SIZE = re.compile(r"(data|model)\s*=\s*(-1|[0-9]+)")
_JOB_VARIABLES = {"num_processes": "JAX_NUM_PROCESSES", "process_id": "JAX_PROCESS_ID"}


def open_mesh(text: str | None) -> Mesh | None:
    """Call this before any device is used: after that, a process cannot join a job."""
    if text is None:
        return None
    found = [_SIZE.fullmatch(part.strip()) for part in text.lower().split(",")]
    sizes = {size[1]: int(size[2]) for size in found if size}
    if len(sizes) != len(found):
        raise ValueError(f"--mesh takes sizes such as model=4 or data=2,model=4; got {text!r}.")
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        _join(address)
    return make_mesh(**sizes)


def _join(address: str) -> None:
    """If the process count and id are not set, JAX gets them from the TPU slice, Slurm or MPI."""
    given = {key: os.environ[name] for key, name in _JOB_VARIABLES.items() if name in os.environ}
    if len(given) == 1 or not all(map(str.isdecimal, given.values())):
        raise ValueError(f"Set both {' and '.join(_JOB_VARIABLES.values())} to whole numbers.")
    place: dict[str, Any] = {key: int(value) for key, value in given.items()}
    if not jax.distributed.is_initialized():
        detection = "deactivate" if place else None
        jax.distributed.initialize(address, **place, cluster_detection_method=detection)
    if jax.default_backend() == "cpu":
        # A collective hangs there if one process compiled it and another took it from the cache.
        jax.config.update("jax_enable_compilation_cache", False)
