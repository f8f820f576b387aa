"""Which kernel runs an operation."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Choice:
    """The kernel that runs an operation, and why.

    Attributes:
        implementation: "xla", "cpu", "gpu" or "tpu".
        reason: What the kernel does here, or what kept the fused one from running.
        fallback: Whether this is slower than the backend's fused kernel would be.
    """

    implementation: str
    reason: str
    fallback: bool = False

    def __str__(self) -> str:
        return f"{self.implementation}: {self.reason}"
