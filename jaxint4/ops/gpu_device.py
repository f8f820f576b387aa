"""The GPU that kernels are compiled for."""

from typing import Any

import jax

from pallas_kernels.gpu.mosaic import Target


def local_gpu() -> Any:
    """Returns the default NVIDIA device, or None on a machine without one."""
    devices = [jax.config.jax_default_device, *jax.local_devices()]
    return next((d for d in devices if getattr(d, "compute_capability", "x")[:1].isdigit()), None)


def current_target() -> Target:
    """Without a GPU, code is lowered for an H100, as Pallas itself assumes."""
    if (device := local_gpu()) is None:
        return Target()
    return Target(int(device.compute_capability.replace(".", "")), device.core_count)
