"""Asking what would happen on a device that this machine may lack."""

import contextlib
from typing import Any, Literal, get_args

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from jaxint4.core.platform import default_platform

Platform = Literal["cpu", "gpu", "tpu"]


def as_if_on(platform: Platform | None) -> contextlib.AbstractContextManager[Any]:
    """Packs weights and chooses kernels for a platform. An absent one is an H100 or a TPU v5e."""
    if platform not in (None, *get_args(Platform)):
        raise ValueError(f"platform must be one of {get_args(Platform)}, got {platform!r}.")
    if platform in (None, default_platform()):
        return contextlib.nullcontext()
    if platform == "tpu":
        chip = AbstractDevice("TPU v5 lite", num_cores=1, platform="tpu")
        mesh = AbstractMesh((1,), ("chip",), (jax.sharding.AxisType.Auto,), abstract_device=chip)
        return jax.sharding.use_abstract_mesh(mesh)
    return jax.default_device(platform)
