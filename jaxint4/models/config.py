"""The settings of a whole decoder."""

import dataclasses
import functools

from jaxint4.models.names import Names
from jaxint4.models.stage import Site, Stage


@dataclasses.dataclass(frozen=True)
class Config:
    """What a family reads from `config.json`.

    Attributes:
        family: Hugging Face's `model_type`.
        context: The most tokens that one sequence may hold.
        blocks: The stages of each layer.
        tied: The embedding is the output head too.
        embedding_scale, logit_scale: What embeddings and logits are multiplied by.
        logit_cap: If given, logits become `cap * tanh(logits / cap)`.
        shared_channels: Channels that the stream starts with as zeros, after the hidden size.
        per_layer_width: If not 0, each layer has its own embedding of this width. They follow the
            shared channels.
        names: What its weights are called in files.
    """

    family: str
    vocab: int
    context: int
    blocks: tuple[tuple[Stage, ...], ...] = dataclasses.field(repr=False)
    tied: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    shared_channels: int = 0
    per_layer_width: int = 0
    names: Names = dataclasses.field(default=Names(), repr=False)

    @property
    def hidden(self) -> int:
        return self.blocks[0][0].hidden

    @property
    def sites(self) -> list[Site]:
        return [site for block in self.blocks for stage in block for site in stage.sites()]

    @property
    def has_experts(self) -> bool:
        return any(site.experts for site in self.sites)

    @functools.cached_property
    def is_recurrent(self) -> bool:
        return any(stage.is_recurrent for block in self.blocks for stage in block)

    @functools.cached_property
    def longest_blocks(self) -> tuple[tuple[Stage, ...], ...] | None:
        """The stages for the longest sequences, if they differ from those for the shortest."""
        blocks = tuple(tuple(x.at_length(self.context) for x in block) for block in self.blocks)
        return None if blocks == self.blocks else blocks

    @property
    def widest_input(self) -> int:
        return max(site.inputs for site in self.sites)
