"""The settings that make the one decoder a Llama, a Mistral, a Qwen or a Gemma."""

import dataclasses

from jaxint4.models.rope import Rope


@dataclasses.dataclass(frozen=True)
class Attention:
    """One layer's attention.

    Attributes:
        scale: What scores are multiplied by.
        window: How many positions a token sees, itself included; None for all before it.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None = None


@dataclasses.dataclass(frozen=True)
class Norm:
    """RMS normalization, multiplied by `offset + weight`."""

    eps: float = 1e-6
    offset: float = 0.0


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    """One layer. Layers with equal settings are traced once between them.

    Attributes:
        activation: A key of `block.ACTIVATIONS`.
        biases: The linear layers that have one.
        qk_norm: Normalize each head's queries and keys.
        output_norms: Normalize what attention and the MLP add to the stream, as Gemma does.
    """

    hidden: int
    intermediate: int
    attention: Attention
    norm: Norm = Norm()
    activation: str = "silu"
    biases: tuple[str, ...] = ()
    qk_norm: bool = False
    output_norms: bool = False

    @property
    def has_plain_key_bias(self) -> bool:
        """Whether a bias is added to the keys with no norm after it."""
        return "k_proj" in self.biases and not self.qk_norm

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Returns [in, out] for each linear layer."""
        queries = self.attention.heads * self.attention.head_dim
        keys = self.attention.kv_heads * self.attention.head_dim
        return {
            "q_proj": (self.hidden, queries),
            "k_proj": (self.hidden, keys),
            "v_proj": (self.hidden, keys),
            "o_proj": (queries, self.hidden),
            "gate_proj": (self.hidden, self.intermediate),
            "up_proj": (self.hidden, self.intermediate),
            "down_proj": (self.intermediate, self.hidden),
        }

    def norm_widths(self) -> dict[str, int]:
        widths = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), self.hidden)
        if self.output_norms:
            widths["pre_feedforward_layernorm"] = widths["post_feedforward_layernorm"] = self.hidden
        if self.qk_norm:
            widths["q_norm"] = widths["k_norm"] = self.attention.head_dim
        return widths


@dataclasses.dataclass(frozen=True)
class Config:
    """A whole model.

    Attributes:
        family: Hugging Face's `model_type`.
        context: The most tokens that one sequence may hold.
        tied: The embedding is the output head too.
        embedding_scale: What embeddings are multiplied by.
    """

    family: str
    vocab: int
    context: int
    blocks: tuple[BlockConfig, ...] = dataclasses.field(repr=False)
    tied: bool = False
    embedding_scale: float = 1.0

    @property
    def hidden(self) -> int:
        return self.blocks[0].hidden
