"""Synchronizing the processes of a `jax.distributed` job. With one process, these do nothing."""

import jax


def is_leader() -> bool:
    """Whether this is process 0, which writes the files that all processes share."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        from jax.experimental.multihost_utils import sync_global_devices

        sync_global_devices(name)


def in_any(flag: bool) -> bool:
    """Whether the flag is set in any process. Every process must call this."""
    if jax.process_count() == 1:
        return flag
    from jax.experimental.multihost_utils import process_allgather

    return bool(process_allgather(flag).any())
