"""The settings of one layer's attention."""

import dataclasses

from jaxint4.ops.attention.rope import Rope


@dataclasses.dataclass(frozen=True)
class Attention:
    """One layer's attention.

    Attributes:
        scale: What scores are multiplied by.
        window: How many positions a token sees, itself included; None for all before it.
        has_sinks: Each head has a learned score that joins its softmax, with no value.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None = None
    has_sinks: bool = False
