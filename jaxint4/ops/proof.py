"""The first-use check of GPU and TPU kernels.

On a kind of device that the project's tests have not passed on, each configuration of a kernel
is first compared with the XLA path, on random operands.
"""

import concurrent.futures
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

# Each `Device.device_kind` that `benchmarks/gpu` or `benchmarks/tpu` has passed on, with the
# version of JAX, since that is the kernels' compiler.
PROVEN_DEVICES = frozenset({("NVIDIA H100 80GB HBM3", "0.11.2")})
TOLERANCE = (
    0.02  # relative to a row's norm: several roundings to bfloat16, and far under one wrong tile
)

_verdicts: dict[Hashable, str | None] = {}


def objection(
    device: Any, configuration: Hashable, trial: Callable[[], tuple[Any, Any]], is_new: bool = False
) -> str | None:
    """Returns why a kernel must not run on this device, or None if it may.

    Args:
        device: Where it would run; None when it is only being lowered.
        configuration: Everything that its machine code depends on.
        trial: Runs it, and returns its results and the XLA path's.
        is_new: The configuration has never run on a device, not even on the proven ones.
    """
    if device is None or (not is_new and (device.device_kind, jax.__version__) in PROVEN_DEVICES):
        return None
    key = device.device_kind, configuration
    if key not in _verdicts:
        # The caller is in the middle of a trace, and a new thread is outside all of JAX's contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            _verdicts[key] = pool.submit(_judge, device, trial).result()
    return _verdicts[key]


def _judge(device: Any, trial: Callable[[], tuple[Any, Any]]) -> str | None:
    subject = f"the fused kernel is untested on {device.device_kind} with this JAX, and"
    try:
        with jax.default_device(device):
            results, expected = map(jax.tree.leaves, jax.device_get(trial()))
    except Exception as error:  # compilers refuse with every type of exception
        return f"{subject} it failed there ({type(error).__name__}: {str(error)[:200]})"
    for result, wanted in zip(results, expected, strict=True):
        result, wanted = np.float32(result), np.float32(wanted)
        distance = np.linalg.norm(result - wanted, axis=-1)
        if not np.all(distance <= TOLERANCE * np.linalg.norm(wanted, axis=-1)):
            return f"{subject} its result disagreed with the XLA path's"
    return None
