"""Which kind of device a computation runs on."""

import jax


def default_platform() -> str:
    """Returns "cpu", "gpu" or "tpu": where a computation with no placed input runs."""
    described = jax.sharding.get_abstract_mesh().abstract_device
    if described and described.platform == "tpu":  # perhaps on a machine that only lowers for one
        return "tpu"
    device = jax.config.jax_default_device
    return getattr(device, "platform", device) or jax.default_backend()
