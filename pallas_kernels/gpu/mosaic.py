"""What differs between devices, and between a device and the interpreter."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

# The shared memory of one block, from the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


class Target(NamedTuple):
    """The device that a kernel is compiled for.

    Attributes:
        sm: The compute capability, such as 90 for Hopper.
        cores: Streaming multiprocessors.
        interpret: Run in the interpreter, with stand-ins for what it lacks.
    """

    sm: int = 90
    cores: int = 132
    interpret: bool = False

    @property
    def has_wgmma(self) -> bool:
        return self.sm == 90

    @property
    def has_tma(self) -> bool:
        return self.sm >= 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the one ahead of it has ended."""
        return self.has_wgmma and not self.interpret

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(self.sm, 99) << 10

    def kernel_options(self, name: str, **compiler_params: Any) -> dict[str, Any]:
        return {
            "kernel_name": name,
            "compiler_params": plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                reduction_scratch_bytes=0,
                **compiler_params,
            ),
            "interpret": plgpu.InterpretGPUParams(detect_races=True) if self.interpret else None,
        }


def swizzled(shape: tuple[int, ...], dtype: Any, row_bytes: int = 128) -> Any:
    """Shared memory in the order that tensor cores read without bank conflicts."""
    tile = 8, row_bytes // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def store(ref: Any, value: Array) -> None:
    """A store with no optimized layout. From jax 0.12 that must be asked for explicitly."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def wgmma(target: Target, sums: Array, a: Array, b_ref: Any) -> Array:
    """Returns sums + a @ b, with a in registers, which the interpreter's wgmma does not take."""
    if not target.interpret:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, a, b_ref))(plgpu.ACC.init(sums))
    b = b_ref[...]
    plgpu.commit_smem()
    return sums + jnp.dot(a, b, preferred_element_type=jnp.float32)


def mma(target: Target, sums: Array, a: Array, b_ref: Any) -> Array:
    """Returns sums + a @ b, on the tensor cores of a device without wgmma."""
    b = plgpu.load(b_ref, layout=plgpu.Layout.MMA_RHS(a.dtype))
    if target.interpret:
        return sums + jnp.dot(a, b, preferred_element_type=jnp.float32)
    return plgpu.mma(sums, a, b)


def wait_for_last_kernel(target: Target) -> None:
    """Must come before any read or write of global memory."""
    if target.overlaps_launches:
        plgpu.griddepcontrol_wait()


def let_next_kernel_start(target: Target) -> None:
    if target.overlaps_launches:
        plgpu.griddepcontrol_launch_dependents()
